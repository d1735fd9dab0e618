/* Multiplies a token by NVFP4 weights that stay in the daemon, by a plain call and then by
 * doorbell. Usage: example_gemv [URL] */
#include <decoded/decoded.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { M = 4, K = 32, BF16_ONE = 0x3F80, BF16_TWO = 0x4000, E4M3_HALF = 0x30 };

static dcd_error error;

static void check(dcd_code code) {
    if (code == DCD_OK) return;
    fprintf(stderr, "%s: %s\n", dcd_code_name(code), error.message);
    exit(1);
}

/* Gives the call a tensor in a buffer of its own. */
static dcd_buffer add(dcd_client *client, dcd_call *call, const char *argument, dcd_memory memory,
                      dcd_layout layout) {
    dcd_tensor tensor = {.layout = layout};
    check(dcd_alloc(client, memory, dcd_layout_span(&layout), &tensor.buffer, &error));
    dcd_set_tensor(call, argument, &tensor);
    return tensor.buffer;
}

int main(int argc, char **argv) {
    dcd_client *client;
    check(dcd_connect(argc > 1 ? argv[1] : NULL, NULL, &client, &error));

    uint8_t w[M][K / 2], w_scale[M][K / 16]; /* every weight of row m is (m + 1) / 2 times 0.5 */
    for (int m = 0; m < M; m++) memset(w[m], 0x11 * (m + 1), sizeof w[m]);
    memset(w_scale, E4M3_HALF, sizeof w_scale);
    dcd_call *call = dcd_call_new("nvfp4_gemv");
    dcd_buffer buffer = add(client, call, "w", DCD_MEMORY_DEVICE, DCD_LAYOUT(DCD_E2M1, M, K / 2));
    check(dcd_write(client, buffer, 0, w, sizeof w, &error));
    buffer = add(client, call, "w_scale", DCD_MEMORY_DEVICE, DCD_LAYOUT(DCD_E4M3, M, K / 16));
    check(dcd_write(client, buffer, 0, w_scale, sizeof w_scale, &error));

    uint16_t *x; /* host memory, so this process needs no GPU context */
    float *out;
    buffer = add(client, call, "x", DCD_MEMORY_HOST, DCD_LAYOUT(DCD_BF16, 1, K));
    check(dcd_map(client, buffer, (void **)&x, NULL, &error));
    buffer = add(client, call, "out", DCD_MEMORY_HOST, DCD_LAYOUT(DCD_F32, 1, M));
    check(dcd_map(client, buffer, (void **)&out, NULL, &error));

    for (int k = 0; k < K; k++) x[k] = BF16_ONE;
    check(dcd_execute(client, call, &error));
    printf("call: %g %g %g %g\n", out[0], out[1], out[2], out[3]); /* 8 16 24 32 */

    dcd_step step;
    dcd_doorbell *doorbell;
    check(dcd_prepare(client, &call, 1, &step, &error));
    check(dcd_doorbell_open(client, &doorbell, &error));
    for (int k = 0; k < K; k++) x[k] = BF16_TWO;
    check(dcd_doorbell_run(doorbell, step, &error));
    printf("step: %g %g %g %g\n", out[0], out[1], out[2], out[3]); /* 16 32 48 64 */

    dcd_doorbell_close(doorbell);
    dcd_call_free(call);
    dcd_close(client);
    return 0;
}
