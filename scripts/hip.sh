# shellcheck shell=bash
# For ./dev: testing the HIP back end without an AMD GPU. See docs/hip.md.

HIP_PACKAGES=(clang-22 clang-tools-22 lld-22 llvm-22 libamdhip64-dev)
HIP_CLANG=/usr/lib/llvm-22/bin/clang++

distribution_has() {
    local package
    for package; do
        is_installed "$package" || [[ $(LC_ALL=C apt-cache policy "$package") =~ Candidate:\ [0-9] ]] ||
            return 1
    done
}

skip_hip() {
    note "hip skipped: $*"
    return 1
}

# Sets hip_compiler to ROCm's clang, or else to the distribution's, which it installs.
find_hip_toolchain() {
    grep -qw avx2 /proc/cpuinfo || skip_hip "the emulator needs an x86-64 CPU with AVX2" || return
    hip_compiler=${ROCM_PATH:-/opt/rocm}/bin/amdclang++
    if [[ -x $hip_compiler ]]; then return; fi
    command -v apt-cache >/dev/null || skip_hip "there is no ROCm" || return
    # A fresh machine has no package lists until something is installed.
    distribution_has "${HIP_PACKAGES[@]}" || as_root apt-get update -qq --error-on=any ||
        die "apt-get update failed, so it is unknown whether there is a HIP toolchain"
    distribution_has "${HIP_PACKAGES[@]}" ||
        skip_hip "there is no ROCm, and the distribution lacks one of: ${HIP_PACKAGES[*]}" || return
    need_packages "${HIP_PACKAGES[@]}" || die "could not install ${HIP_PACKAGES[*]}"
    hip_compiler=$HIP_CLANG
}

# The lint part's build has none of these files. Kernels are read as the GPU compiler reads
# them, and the rig as the emulator does.
tidy_hip() {
    {
        list_files kernels/hip tests/emulator | matching '\.c$'
        echo tests/bench/rig_gpu.cu
    } | tidy -p build-hip --extra-arg=-Wno-unknown-warning-option
    list_files kernels/hip | matching '\.hip$' |
        tidy -- -x hip -std=c++17 -nogpulib -nogpuinc --cuda-device-only --offload-arch=gfx950 \
            -I"$PWD" -I"$PWD/proto/include" -DDECODED_HIP_LANGUAGE='"kernels/hip/language.cuh"'
}

prepare_hip() {
    configure build-hip -DDECODED_WERROR=ON -DDECODED_CUDA=OFF -DDECODED_HIP=ON \
        -DDECODED_HIP_COMPILER="$hip_compiler" -DDECODED_HIP_EMULATOR=ON
    compile build-hip hip_tests
    tidy_hip
}

test_hip() {
    run_tests build-hip hip
    with_package build-hip tests/models/test_emulated.py
}
