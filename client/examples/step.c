/* One step for every batch size up to 8, run by doorbell: y = w x, on memory that both sides see.
 */
#include <decoded/decoded.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST = 8, WIDTH = 16, F16_ONE = 0x3c00 };

static dcd_error error;

static void check(dcd_code code) {
    if (code == DCD_OK) return;
    fprintf(stderr, "%s\n", error.message);
    exit(EXIT_FAILURE);
}

/* Gives the call a tensor in pinned host memory, and us its address. */
static void *attach(dcd_client *client, dcd_call *call, const char *argument, dcd_layout layout,
                    size_t bytes) {
    dcd_tensor tensor = {.layout = layout};
    void *address;
    check(dcd_alloc(client, DCD_MEMORY_HOST, bytes, &tensor.buffer, &error));
    check(dcd_map(client, tensor.buffer, &address, NULL, &error));
    dcd_set_tensor(call, argument, &tensor);
    return address;
}

int main(void) {
    dcd_client *client;
    check(dcd_connect(NULL, NULL, &client, &error));

    dcd_call *call = dcd_call_new("gemv");
    dcd_set_text(call, "out_dtype", "f32");
    uint16_t *w = attach(client, call, "w", DCD_LAYOUT(DCD_F16, 1, WIDTH), sizeof(uint16_t[WIDTH]));
    uint16_t *x = attach(client, call, "x", DCD_LAYOUT(DCD_F16, DCD_TOKENS, WIDTH),
                         sizeof(uint16_t[MOST][WIDTH]));
    float *y = attach(client, call, "out", DCD_LAYOUT(DCD_F32, DCD_TOKENS, 1), sizeof(float[MOST]));
    for (int i = 0; i < WIDTH; i++) w[i] = F16_ONE;
    for (int i = 0; i < MOST * WIDTH; i++) x[i] = F16_ONE;

    dcd_step step;
    dcd_doorbell *doorbell;
    check(dcd_prepare_open(client, &call, 1, (dcd_sizes){.tokens = MOST}, &step, &error));
    check(dcd_doorbell_open(client, &doorbell, &error));
    check(dcd_doorbell_run_at(doorbell, step, (dcd_sizes){.tokens = 3}, &error));
    printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]); /* 16 16 16 0 */

    dcd_doorbell_close(doorbell);
    dcd_call_free(call);
    dcd_close(client);
    return 0;
}
