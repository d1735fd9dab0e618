# shellcheck shell=bash
# For ./dev: installing what is missing, and running CMake.

JOBS=${JOBS:-$(nproc)}

# NVIDIA's installer leaves nvcc off the PATH.
if ! command -v nvcc >/dev/null && [[ -x /usr/local/cuda/bin/nvcc ]]; then
    PATH=$PATH:/usr/local/cuda/bin
fi

note() { echo "dev: $*" >&2; }

die() {
    note "$*"
    exit 1
}

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

is_installed() {
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null) =~ (^|$'\n')installed ]]
}

need_packages() {
    if ! command -v apt-get >/dev/null; then
        note "this is not Debian or Ubuntu; assuming that you have the likes of: $*"
        return
    fi
    local package missing=()
    for package; do
        is_installed "$package" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || command -v sudo >/dev/null ||
        die "as root, please run: apt-get install ${missing[*]}"
    note "installing with $( ((EUID == 0)) || echo 'sudo ')apt-get: ${missing[*]}"
    as_root apt-get update -qq || note "apt-get update failed; trying the lists at hand"
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need_python() {
    python3 -c 'import ensurepip' 2>/dev/null || need_packages python3 python3-venv ca-certificates
}

need_python_tools() {
    if cmp -s scripts/requirements.txt .venv/requirements.txt && [[ -x .venv/bin/python ]]; then
        return
    fi
    need_python
    note "installing scripts/requirements.txt into .venv"
    [[ -x .venv/bin/python && -x .venv/bin/pip ]] || python3 -m venv --clear .venv
    .venv/bin/python -m pip install -q --disable-pip-version-check --no-compile \
        -r scripts/requirements.txt
    cp scripts/requirements.txt .venv/requirements.txt
}

# For the tests of the metrics. Unpacked into .venv, since installing it would start a service.
need_prometheus() {
    if command -v promtool >/dev/null || [[ -x .venv/bin/promtool ]]; then return; fi
    note "unpacking Debian's prometheus into .venv"
    local folder package packages=(prometheus)
    folder=$(mktemp -d)
    if apt-cache show promtool 2>/dev/null | grep -q '^Package'; then packages+=(promtool); fi
    if env -C "$folder" apt-get download -qq "${packages[@]}" 2>/dev/null; then
        for package in "$folder"/*.deb; do dpkg-deb --extract "$package" "$folder"; done
        mv "$folder"/usr/bin/{prometheus,promtool} .venv/bin
    else
        note "apt-get cannot download prometheus, which the tests of the metrics need"
    fi
    rm -r "$folder"
}

# PyPI's PyTorch is the only one that every machine can get, and it brings 4 GB of CUDA libraries.
# uv fetches and unpacks them side by side, which pip does not.
need_torch() {
    cmp -s scripts/requirements-torch.txt .venv/requirements-torch.txt && return
    note "installing scripts/requirements-torch.txt into .venv"
    .venv/bin/uv pip install -q --python .venv/bin/python -r scripts/requirements-torch.txt \
        -c scripts/requirements.txt
    cp scripts/requirements-torch.txt .venv/
}

# The nvcc that build/ uses, or nothing.
cuda_compiler() {
    grep -q '^build decoded_cuda:' build/build.ninja || return 0
    sed -n 's|^CMAKE_CUDA_COMPILER:[A-Z]*=/|/|p' build/CMakeCache.txt
}

# configure FOLDER [CMAKE_OPTION...]
configure() {
    need_packages build-essential cmake ninja-build pkg-config libuv1-dev libnng-dev \
        libmbedtls-dev libmsgpack-dev libjansson-dev uthash-dev libcmocka-dev libsystemd-dev
    local options
    read -ra options <<<"${CMAKE_ARGS:-}"
    # CMake would remember for good that the toolkit was once missing.
    if grep -qs '^CMAKE_CUDA_COMPILER:.*NOTFOUND' "$1/CMakeCache.txt"; then
        options+=(-UCMAKE_CUDA_COMPILER)
    fi
    CMAKE_GENERATOR=Ninja cmake -S . -B "$1" --log-level=WARNING "${options[@]}" "${@:2}" >/dev/null
}

# compile FOLDER [TARGET...]
compile() {
    note "building in $1/"
    cmake --build "$1" --parallel "$JOBS" ${2:+--target "${@:2}"}
}
