/* Multiplies a token by NVFP4 weights with no daemon. On a GPU the calls are the same, with device
 * pointers and your stream. */
#include <decoded/kernels.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { M = 4, K = 32, BF16_ONE = 0x3F80, E4M3_HALF = 0x30 };

static dcd_error error;

static void check(dcd_code code) {
    if (code == DCD_OK) return;
    fprintf(stderr, "%s: %s\n", dcd_code_name(code), error.message);
    exit(1);
}

int main(void) {
    uint8_t w[M][K / 2], w_scale[M][K / 16]; /* every weight of row m is (m + 1) / 2 times 0.5 */
    uint16_t x[K];
    float out[M];
    for (int m = 0; m < M; m++) memset(w[m], 0x11 * (m + 1), sizeof w[m]);
    memset(w_scale, E4M3_HALF, sizeof w_scale);
    for (int k = 0; k < K; k++) x[k] = BF16_ONE;

    const dcd_argument tensors[] = {{"w", w, DCD_LAYOUT(DCD_E2M1, M, K / 2)},
                                    {"w_scale", w_scale, DCD_LAYOUT(DCD_E4M3, M, K / 16)},
                                    {"x", x, DCD_LAYOUT(DCD_BF16, 1, K)},
                                    {"out", out, DCD_LAYOUT(DCD_F32, 1, M)},
                                    {0}};
    const dcd_kernel_call call = {.op = "nvfp4_gemv", .tensors = tensors};

    dcd_kernels *kernels;
    uint64_t bytes;
    check(dcd_kernels_open("cpu", 0, &kernels, &error));
    check(dcd_kernels_workspace(kernels, &call, &bytes, &error));
    void *workspace = bytes ? malloc(bytes) : NULL;
    check(dcd_kernels_launch(kernels, &call, NULL, workspace, bytes, &error));
    check(dcd_kernels_error(kernels, &error)); /* on a GPU, after synchronising the stream */
    printf("%g %g %g %g\n", out[0], out[1], out[2], out[3]); /* 8 16 24 32 */

    free(workspace);
    dcd_kernels_close(kernels);
    return 0;
}
