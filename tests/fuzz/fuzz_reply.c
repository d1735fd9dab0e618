/* libdecoded's reading of replies. An input's first byte chooses a function of the library, and a
 * server in this process answers its first request with the rest. */
#include "proto/wire/wire.h"
#include "tests/fuzz/fuzz.h"

#include <decoded/decoded.h>
#include <nng/nng.h>
#include <nng/protocol/reqrep0/rep.h>
#include <pthread.h>
#include <stdatomic.h>

#define URL "ipc://reply.sock"

static nng_socket server;
static _Atomic(nng_msg *) next_reply;
static dcd_client *client;

/* Welcomes a hello, and refuses all else. */
static nng_msg *usual_reply(nng_msg *request) {
    static const char *const limits[] = {"message_bytes", "inline_bytes", "queue_depth",
                                         "queue_bytes", "reply_cache_bytes"};
    static const char token[WIRE_TOKEN_BYTES];
    const bool hello = memmem(nng_msg_body(request), nng_msg_len(request), "hello", 5);
    wire_writer fields;
    wire_begin(&fields);
    wire_put_uint(&fields, "version", WIRE_VERSION);
    wire_put_bytes(&fields, "token", token, sizeof token);
    wire_open_map(&fields, "limits");
    for (size_t i = 0; i < COUNT_OF(limits); i++) wire_put_uint(&fields, limits[i], 1 << 20);
    wire_close(&fields);
    wire_put_outcome(&fields, hello ? DCD_OK : DCD_IO, &(dcd_error){DCD_IO, "no more replies"});
    nng_msg *reply = NULL;
    INSIST(wire_finish(&fields, NULL) == DCD_OK && nng_msg_alloc(&reply, 0) == 0);
    INSIST(nng_msg_append(reply, fields.buffer.data, fields.buffer.size) == 0);
    wire_discard(&fields);
    return reply;
}

static void *serve(void *unused) {
    nng_msg *request;
    while (nng_recvmsg(server, &request, 0) == 0) {
        nng_msg *reply = atomic_exchange(&next_reply, NULL);
        if (!reply) reply = usual_reply(request);
        nng_msg_free(request);
        if (nng_sendmsg(server, reply, 0) != 0) nng_msg_free(reply);
    }
    return unused;
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    pthread_t thread;
    INSIST(nng_rep0_open(&server) == 0 && nng_listen(server, URL, NULL, 0) == 0);
    INSIST(pthread_create(&thread, NULL, serve, NULL) == 0);
    INSIST(dcd_connect(URL, NULL, &client, NULL) == DCD_OK);
    return 0;
}

static dcd_code connect_and_write(dcd_error *error) {
    dcd_client *fresh;
    TRY(dcd_connect(URL, NULL, &fresh, error));
    const char *name = dcd_info_text(fresh, "device.name");
    dcd_info_number(fresh, "epoch");
    dcd_has_feature(fresh, "doorbells");
    const dcd_code code = dcd_write(fresh, 1, 0, name, name ? strlen(name) : 0, error);
    dcd_close(fresh);
    return code;
}

static dcd_code call_with_strided_output(dcd_error *error) {
    const uint16_t w[2][16] = {0};
    float out[2][3];
    const dcd_layout rows = DCD_LAYOUT(DCD_F16, 2, 16);
    dcd_layout padded = DCD_LAYOUT(DCD_F32, 2, 2);
    padded.strides[0] = 3;
    dcd_call *call = dcd_call_new("gemv");
    dcd_set_inline(call, "w", w, &rows);
    dcd_set_inline(call, "x", w, &rows);
    dcd_set_inline(call, "out", out, &padded);
    dcd_request *request;
    INSIST(dcd_submit(client, &call, 1, 0, &request, error) == DCD_OK);
    const dcd_code code = dcd_wait(request, DCD_FOREVER, error);
    for (dcd_detail detail = 0; detail <= DCD_FAILED_CALL; detail++)
        INSIST(dcd_request_detail(request, detail) >= -1);
    dcd_request_free(request);
    dcd_call_free(call);
    return code;
}

static dcd_code run_with_reads(dcd_error *error) {
    char first[4], second[8];
    const dcd_transfer reads[] = {{.buffer = 1, .size = sizeof first, .read = first},
                                  {.buffer = 1, .size = sizeof second, .read = second}};
    return dcd_run(client, 1, reads, COUNT_OF(reads), error);
}

static dcd_code read_bytes(dcd_error *error) {
    char bytes[8];
    return dcd_read(client, 1, 0, bytes, sizeof bytes, error);
}

static dcd_code allocate(dcd_error *error) {
    dcd_buffer buffer;
    return dcd_alloc(client, DCD_MEMORY_DEVICE, 1, &buffer, error);
}

static dcd_code look_up(dcd_error *error) {
    dcd_tensor tensor;
    return dcd_lookup(client, "name", &tensor, error);
}

static int check_entry(const dcd_entry *entry, void *context) {
    (void)context;
    INSIST(strlen(entry->name) <= WIRE_MAX_NAME && dcd_layout_span(&entry->layout) >= 0);
    return 0;
}

static dcd_code list(dcd_error *error) { return dcd_list(client, NULL, check_entry, NULL, error); }

static dcd_code fetch_stats(dcd_error *error) {
    char *json;
    TRY(dcd_stats(URL, NULL, &json, error));
    INSIST(json[0] == '{');
    dcd_stats_free(json);
    return DCD_OK;
}

/* In the order of the replies in seeds.py. */
static dcd_code (*const functions[])(dcd_error *) = {connect_and_write,
                                                     call_with_strided_output,
                                                     run_with_reads,
                                                     read_bytes,
                                                     allocate,
                                                     look_up,
                                                     list,
                                                     fetch_stats};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0) return 0;
    nng_msg *reply = NULL;
    INSIST(nng_msg_alloc(&reply, 0) == 0 && nng_msg_append(reply, data + 1, size - 1) == 0);
    next_reply = reply;
    dcd_error error = {0};
    const dcd_code code = functions[data[0] % COUNT_OF(functions)](&error);
    INSIST(!next_reply);
    INSIST(code == DCD_OK || (error.code == code && memchr(error.message, 0, DCD_MESSAGE_SIZE)));
    return 0;
}
