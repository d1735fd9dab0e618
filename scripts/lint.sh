# shellcheck shell=bash
# For ./dev: lint and format. The tools come from .venv, so every machine has the same versions.

C_FAMILY='\.(c|h|cpp|hpp|cu|cuh|hip)$'

# The files under the given paths; without any, all of the project's.
list_files() {
    (($#)) || set -- .
    find "$@" \( -path './build*' -o -path ./dist -o -name '.?*' \) -prune -o -type f -print |
        sed 's|^\./||' | sort
}

# matching PATTERN [GREP_OPTION...]: filters a list, which may come out empty.
matching() { grep -E "${@:2}" -- "$1" || (($? == 1)); }

with_each() { xargs -r -d '\n' "$@"; }

shell_scripts() {
    # shellcheck disable=SC2016 # awk's own variable
    with_each awk '/^#!.*[\/ ](ba)?sh$|^# shellcheck shell/ { print FILENAME } { nextfile }'
}

only_compiled() {
    local file
    while read -r file; do
        if grep -qF "/$file\"" build/compile_commands.json; then
            echo "$file"
        else
            note "not in this build, so clang-tidy skips it: $file"
        fi
    done
}

tidy() { with_each -P "$JOBS" -I {} .venv/bin/clang-tidy --quiet {} "$@"; }

# clang cannot read nvcc's command lines. Its device pass sees the host code too.
tidy_cuda() {
    local toolkit
    toolkit=$(dirname "$(dirname "$(readlink -f "$(cuda_compiler)")")")
    tidy -- -x cuda -std=c++17 --cuda-path="$toolkit" --cuda-gpu-arch=sm_90a --cuda-device-only \
        -nocudalib -Wno-unknown-cuda-version -Wno-unknown-attributes \
        -isystem "$toolkit/include/cccl" \
        -Xclang -target-sdk-version=12.0 -I"$PWD" -I"$PWD/proto/include" -DDECODED_VERSION='"lint"'
}

lint() {
    need_python_tools
    need_packages shellcheck
    configure build
    run_linters "$@"
}

# Every tool runs, so that one pass shows all that is wrong.
run_linters() {
    local files failed=()
    files=$(list_files "$@")
    matching "$C_FAMILY" <<<"$files" | with_each .venv/bin/clang-format --dry-run --Werror ||
        failed+=(clang-format)
    matching '\.py$' <<<"$files" | with_each .venv/bin/ruff format -q --diff || failed+=(ruff-format)
    matching '\.py$' <<<"$files" | with_each .venv/bin/ruff check -q || failed+=(ruff)
    matching '\.py$' <<<"$files" | matching '(^|/)tests/' -v | with_each .venv/bin/mypy ||
        failed+=(mypy)
    shell_scripts <<<"$files" | with_each shellcheck --external-sources .ci/run || failed+=(shellcheck)
    list_files . | .venv/bin/python scripts/includes.py || failed+=(includes)
    matching '\.(c|cpp)$' <<<"$files" | only_compiled | tidy -p build || failed+=(clang-tidy)
    matching '\.cu$' <<<"$files" | only_compiled | tidy_cuda || failed+=(clang-tidy-cuda)
    ((${#failed[@]} == 0)) || die "lint failed: ${failed[*]} (./dev format mends the layout)"
}

format() {
    need_python_tools
    list_files "$@" | matching "$C_FAMILY" | with_each .venv/bin/clang-format -i
    list_files "$@" | matching '\.py$' | with_each .venv/bin/ruff check -q --select I --fix
    list_files "$@" | matching '\.py$' | with_each .venv/bin/ruff format -q
}
