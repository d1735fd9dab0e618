# shellcheck shell=bash
# For ./dev: the libFuzzer targets of tests/fuzz, under ASan and UBSan.

FUZZ_TARGETS=(request reply safetensors)

need_libfuzzer() {
    compgen -G "$(clang -print-runtime-dir 2>/dev/null)/libclang_rt.fuzzer*" >/dev/null ||
        need_packages clang libclang-rt-dev
}

prepare_fuzz() {
    CC=clang configure build-fuzz -DDECODED_CUDA=OFF -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-Og \
        -DDECODED_SANITIZE=address,undefined,fuzzer-no-link
    compile build-fuzz "${FUZZ_TARGETS[@]/#/fuzz_}"
}

# run_fuzzer TARGET [LIBFUZZER_OPTION...]: its corpus, log and findings stay in build-fuzz/TARGET.
run_fuzzer() {
    local folder=build-fuzz/$1 launcher=()
    if setarch -R true 2>/dev/null; then launcher=(setarch -R); fi
    .venv/bin/python tests/fuzz/seeds.py "$1" "$folder/corpus" "$folder/dictionary"
    # Threads hold memory from one input to the next, so leaks are looked for at the end alone.
    if ! UBSAN_OPTIONS=print_stacktrace=1 env -C "$folder" "${launcher[@]}" "../bin/fuzz_$1" \
        -dict=dictionary -max_len=4096 -timeout=120 -detect_leaks=0 "${@:2}" corpus \
        2>"$folder/log"; then
        tail -n 60 "$folder/log" >&2
        die "fuzz_$1 failed; the input is in $folder"
    fi
    note "fuzz_$1: $(grep DONE "$folder/log")"
}

# fuzz [SECONDS [TARGET...]]
fuzz() {
    local target targets=("${@:2}")
    ((${#targets[@]})) || targets=("${FUZZ_TARGETS[@]}")
    need_libfuzzer
    need_python_tools
    prepare_fuzz
    for target in "${targets[@]}"; do run_fuzzer "$target" -max_total_time="${1:-600}"; done
}

test_fuzz() {
    local target
    for target in "${FUZZ_TARGETS[@]}"; do
        rm -rf "build-fuzz/$target"
        run_fuzzer "$target" -seed=1 -max_total_time=2
    done
}
