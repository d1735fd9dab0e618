# shellcheck shell=bash
# For ./dev: the parts of `./dev test`. A part has a prepare_PART, which compiles or lints, and may
# have a test_PART. Tests spend much of their time waiting, so the later parts are prepared behind
# them, on whatever CPU time they leave. Two parts' tests never run at once.

TEST_PARTS=(lint release python models frontend packages asan tsan fuzz hip)

# check_skips FOLDER: of the last run against that build.
check_skips() { .venv/bin/python scripts/skips.py "$1" "$1/results.xml"; }

# run_pytest FOLDER ARGUMENT...
run_pytest() {
    DECODED_BUILD=$PWD/$1 "${launcher[@]}" .venv/bin/pytest --junitxml="$1/results.xml" "${@:2}"
    check_skips "$1"
}

# run_tests FOLDER [LABEL]: ctest and pytest against one build.
run_tests() {
    local label=${2:-} launcher=()
    # The sanitizers of GCC 13 and older cannot start under a recent kernel's address randomisation.
    if [[ $1 != build ]] && setarch -R true 2>/dev/null; then launcher=(setarch -R); fi
    local -x UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1
    "${launcher[@]}" ctest --test-dir "$1" --parallel "$JOBS" --output-on-failure \
        --no-tests=error --output-junit "$PWD/$1/results.xml" ${label:+-L "$label"}
    check_skips "$1"
    run_pytest "$1" -n 2 ${label:+-m "$label"}
}

# build_sanitized FOLDER SANITIZERS
build_sanitized() {
    configure "$1" -DDECODED_WERROR=ON -DDECODED_CUDA=OFF -DDECODED_SANITIZE="$2"
    compile "$1"
}

prepare_release() { compile build; }
prepare_python() { compile build; }
prepare_models() { compile build; }
prepare_frontend() { compile build; }
prepare_packages() { compile build; }
prepare_asan() { build_sanitized build-asan address,undefined; }
prepare_tsan() { build_sanitized build-tsan thread; }
# It compiles every kernel five times, so it runs only when it is named.
prepare_chips() {
    configure build-chips -DDECODED_WERROR=ON -DDECODED_CUDA_TARGETS=80,86,89,100,120
    compile build-chips decoded_cuda
}
prepare_lint() { run_linters .; }

test_release() { run_tests build; }
test_packages() { run_pytest build tests/packages; }
test_chips() { run_pytest build-chips tests/cuda; }
test_asan() { run_tests build-asan; }
test_tsan() { run_tests build-tsan threads; }

# with_package FOLDER ARGUMENT...: pytest, with the Python package on that build.
with_package() {
    PYTHONPATH=$PWD/client/python OMP_NUM_THREADS=1 run_pytest "$@"
}

test_python() { with_package build tests/python -n 2 --dist loadfile; }
test_models() { with_package build tests/models; }
test_frontend() { with_package build tests/frontend -n 2 --dist loadfile; }

# is_among WORD [WORD...]
is_among() { [[ " ${*:2} " == *" $1 "* ]]; }

# prepare_parts FOLDER PART...: prints each part's name when it is ready. The logs go in FOLDER.
prepare_parts() {
    chrt --idle --pid 0 "$BASHPID" 2>/dev/null || true
    local part
    for part in "${@:2}"; do
        "prepare_$part" >"$1/$part" 2>&1
        echo "$part"
    done
}

# Sets `prepared` to a descriptor that has the names, and `logs` to the folder.
start_preparing() {
    logs=$(mktemp -d)
    mkfifo "$logs/prepared"
    set -m # a process group of its own, so that its compilers can be stopped with it
    prepare_parts "$logs" "$@" >"$logs/prepared" </dev/null &
    set +m
    preparer=$!
    trap 'kill -- "-$preparer" 2>/dev/null || true; rm -r "$logs"' EXIT
    exec {prepared}<"$logs/prepared"
}

test_parts() {
    (($#)) || set -- "${TEST_PARTS[@]}"
    local part parts=() ready start
    for part; do
        is_among "$part" "${TEST_PARTS[@]}" chips ||
            die "there is no part '$part': use ${TEST_PARTS[*]} chips"
    done
    # Without cached bytecode, each of hundreds of processes would compile its imports again.
    unset PYTHONDONTWRITEBYTECODE

    # What may ask for a password, or changes what several parts read, comes before any part.
    need_python
    need_python_tools &
    local installer=$!
    configure build -DDECODED_WERROR=ON
    if command -v nvcc >/dev/null && [[ -z $(cuda_compiler) && ${CMAKE_ARGS:-} != *DECODED_CUDA=* ]]; then
        die "this machine has nvcc, and build/ has no CUDA; set DECODED_CUDA in CMAKE_ARGS"
    fi
    for part; do
        case $part in
        packages) need_packages dpkg-dev file git groff-base ;;
        frontend) need_packages openssl ;;
        lint) need_packages shellcheck ;;
        fuzz) need_libfuzzer ;;
        chips) [[ -n $(cuda_compiler) ]] || { note "chips skipped: no CUDA toolkit" && continue; } ;;
        hip) find_hip_toolchain || continue ;;
        esac
        parts+=("$part")
    done
    wait "$installer"
    start_preparing "${parts[@]}"
    if is_among release "$@"; then need_prometheus; fi
    for part in python models frontend hip; do
        if is_among "$part" "$@"; then need_torch; fi
    done

    for part in "${parts[@]}"; do
        start=$SECONDS
        note "testing: $part"
        read -r -u "$prepared" ready || ready=
        cat "$logs/$part"
        [[ $ready == "$part" ]] || die "$part failed"
        if declare -F "test_$part" >/dev/null; then "test_$part"; fi
        note "$part passed in $((SECONDS - start)) s"
    done
}
