/* The request parser and all that lies behind it: an engine on the CPU runs in this process.
 *
 * An input is one client's messages, with SEPARATOR between them. Each gets the client's token and
 * its number. Handles are never used twice, so an input writes HANDLE and a byte n for the n-th one
 * after its client's. Every message must get a well-formed reply. */
#include "daemon/engine.h"
#include "daemon/keeper/link.h"
#include "proto/wire/wire.h"
#include "tests/fuzz/fuzz.h"

#include <endian.h>
#include <nng/nng.h>
#include <nng/protocol/reqrep0/req.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#define SEPARATOR "\xc1\xc1" /* no msgpack value starts with this byte */
#define HANDLE "\xcfHANDLE_" /* a 64-bit number, less its last byte */

enum { FIXMAP = 0x80, MAP32_HEADER = 5, MOST_FIXMAP_ENTRIES = 15, REPLY_MS = 60000 };

typedef struct session {
    char token[WIRE_TOKEN_BYTES];
    uint64_t client, seq;
} session;

static config settings;
static int link_ends[2];
static nng_socket connection;
static nng_msg *reply_bytes;
static wire_message reply; /* the latest */

static void *run_engine(void *unused) {
    engine_run(&settings, link_ends[1]);
    return unused;
}

static void *discard_records(void *unused) {
    frame message;
    while (frame_receive(link_ends[0], &message)) frame_release(&message);
    return unused;
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    char *flags[] = {"decoded",
                     "--backend=cpu",
                     "--listen=ipc://request.sock",
                     "--max-memory=16M",
                     "--max-host-memory=4M",
                     "--max-work=1M",
                     "--max-message=128K",
                     "--max-clients=4",
                     "--queue-depth=8",
                     "--spin-us=0",
                     "--stall-ms=600000"};
    bool finished;
    pthread_t thread;
    frame message = bare_frame(FRAME_COMMIT, 0);
    INSIST(config_parse(COUNT_OF(flags), flags, &settings, &finished, NULL) == DCD_OK);
    INSIST(socketpair(AF_UNIX, SOCK_STREAM, 0, link_ends) == 0);
    INSIST(frame_send(link_ends[0], &message));
    INSIST(pthread_create(&thread, NULL, run_engine, NULL) == 0);
    while (message.kind != FRAME_READY) {
        INSIST(frame_receive(link_ends[0], &message));
        frame_release(&message);
    }
    INSIST(pthread_create(&thread, NULL, discard_records, NULL) == 0);
    INSIST(nng_req0_open(&connection) == 0);
    INSIST(nng_socket_set_ms(connection, NNG_OPT_RECVTIMEO, REPLY_MS) == 0);
    INSIST(nng_socket_set_ms(connection, NNG_OPT_REQ_RESENDTIME, NNG_DURATION_INFINITE) == 0);
    INSIST(nng_dial(connection, settings.listen.urls[0].text, NULL, 0) == 0);
    return 0;
}

static dcd_code ask(void *bytes, size_t size) {
    wire_bytes name = {"", 0};
    dcd_code code = DCD_OK;
    wire_release(&reply);
    nng_msg_free(reply_bytes);
    INSIST(nng_send(connection, bytes, size, 0) == 0);
    INSIST(nng_recvmsg(connection, &reply_bytes, 0) == 0);
    INSIST(wire_parse(nng_msg_body(reply_bytes), nng_msg_len(reply_bytes), &reply, NULL) == DCD_OK);
    INSIST(wire_get_text(&reply.root, "code", WIRE_REQUIRED, &name, NULL) == DCD_OK);
    INSIST(code_from_name(name.data, name.size, &code));
    INSIST(code == DCD_OK || wire_find(&reply.root, "message"));
    return code;
}

static dcd_code ask_written(wire_writer *message) {
    INSIST(wire_finish(message, NULL) == DCD_OK);
    const dcd_code code = ask(message->buffer.data, message->buffer.size);
    wire_discard(message);
    return code;
}

static void begin_numbered(wire_writer *message, session *s, const char *type) {
    wire_begin(message);
    if (type) wire_put_text(message, "type", type);
    wire_put_bytes(message, "token", s->token, sizeof s->token);
    wire_put_uint(message, "seq", ++s->seq);
}

static session greeted(void) {
    session s = {0};
    wire_bytes token = {"", 0};
    INSIST(wire_get_bytes(&reply.root, "token", WIRE_REQUIRED, &token, NULL) == DCD_OK);
    INSIST(wire_get_uint(&reply.root, "client", WIRE_REQUIRED, &s.client, NULL) == DCD_OK);
    memcpy(s.token, token.data, sizeof s.token);
    return s;
}

static session say_hello(void) {
    wire_writer message;
    wire_begin(&message);
    wire_put_text(&message, "type", "hello");
    wire_put_uint(&message, "version", WIRE_VERSION);
    INSIST(ask_written(&message) == DCD_OK);
    return greeted();
}

static void say_bye(session s) {
    wire_writer message;
    begin_numbered(&message, &s, "bye");
    const dcd_code code = ask_written(&message);
    INSIST(code == DCD_OK || code == DCD_EXPIRED);
}

/* Names outlive their client, and would reach into the next input. */
static void remove_names(void) {
    session s = say_hello();
    wire_writer message;
    msgpack_object_array names = {0};
    begin_numbered(&message, &s, "list");
    INSIST(ask_written(&message) == DCD_OK);
    INSIST(wire_get_list(&reply.root, "names", WIRE_REQUIRED, &names, NULL) == DCD_OK);
    begin_numbered(&message, &s, "remove");
    wire_open_list(&message, "names");
    for (uint32_t i = 0; i < names.size; i++)
        wire_put_value(&message, NULL, wire_find(&names.ptr[i], "name"));
    wire_close(&message);
    INSIST(ask_written(&message) == DCD_OK);
    say_bye(s);
}

/* So do models. */
static void remove_models(void) {
    session s = say_hello();
    for (;;) {
        wire_writer message;
        msgpack_object_array models = {0};
        begin_numbered(&message, &s, "models");
        INSIST(ask_written(&message) == DCD_OK);
        INSIST(wire_get_list(&reply.root, "models", WIRE_REQUIRED, &models, NULL) == DCD_OK);
        if (models.size == 0) break;
        begin_numbered(&message, &s, "remove_model");
        wire_put_value(&message, "name", wire_find(wire_find(models.ptr, "spec"), "name"));
        INSIST(ask_written(&message) == DCD_OK);
    }
    say_bye(s);
}

/* With no receipt to quote, it is answered at once. */
static void receive(const session *s) {
    wire_writer message;
    wire_begin(&message);
    wire_put_text(&message, "type", "receive");
    wire_put_bytes(&message, "token", s->token, sizeof s->token);
    const dcd_code code = ask_written(&message);
    INSIST(code == DCD_OK || code == DCD_EXPIRED);
}

static void fill_in_handles(uint8_t *bytes, size_t size, uint64_t client_id) {
    const size_t length = sizeof HANDLE - 1;
    for (size_t at = 0; at + length < size; at++) {
        if (bytes[at] != (uint8_t)HANDLE[0] || memcmp(bytes + at, HANDLE, length) != 0) continue;
        const uint64_t handle = htobe64(client_id + bytes[at + length]);
        memcpy(bytes + at + 1, &handle, sizeof handle);
    }
}

static void send_numbered(session *s, const uint8_t *data, size_t size) {
    if (!s->client) *s = say_hello();
    wire_writer numbers;
    begin_numbered(&numbers, s, NULL);
    INSIST(wire_finish(&numbers, NULL) == DCD_OK);
    const size_t added = numbers.buffer.size - MAP32_HEADER;
    uint8_t *bytes = malloc(size + added);
    INSIST(bytes);
    memcpy(bytes, data, size);
    memcpy(bytes + size, numbers.buffer.data + MAP32_HEADER, added);
    bytes[0] += 2;
    fill_in_handles(bytes, size, s->client);
    const dcd_code code = ask(bytes, size + added);
    /* Such a message may have stopped short of using its number. */
    if (code == DCD_BAD_MESSAGE && memmem(data, size, HANDLE, sizeof HANDLE - 1)) {
        wire_message changed;
        if (wire_parse(bytes, size + added, &changed, NULL) != DCD_OK) s->seq--;
        wire_release(&changed);
    }
    free(bytes);
    wire_discard(&numbers);
}

static bool has_key(const wire_value *map, const char *key) {
    for (uint32_t i = 0; i < map->via.map.size; i++)
        if (wire_equals(wire_key(&map->via.map.ptr[i]), key)) return true;
    return false;
}

static void send_message(session *s, const uint8_t *data, size_t size) {
    wire_message message;
    wire_bytes type = {"", 0};
    if (wire_parse(data, size, &message, NULL) != DCD_OK) return; /* as the engine would find */
    wire_get_text(&message.root, "type", WIRE_OPTIONAL, &type, NULL);
    const bool hello = wire_equals(type, "hello");
    const bool receives = wire_equals(type, "receive");
    const bool numbered = has_key(&message.root, "token") || has_key(&message.root, "seq");
    wire_release(&message);
    if (receives && s->client)
        receive(s);
    else if (!hello && !receives && !numbered && data[0] + 2 <= FIXMAP + MOST_FIXMAP_ENTRIES)
        send_numbered(s, data, size);
    else if (ask((void *)data, size) == DCD_OK)
        say_bye(greeted());
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    session s = {0};
    for (size_t at = 0; at < size;) {
        const uint8_t *end = memmem(data + at, size - at, SEPARATOR, sizeof SEPARATOR - 1);
        const size_t length = end ? (size_t)(end - data) - at : size - at;
        send_message(&s, data + at, length);
        at += length + sizeof SEPARATOR - 1;
    }
    if (!s.client) return 0;
    say_bye(s);
    if (memmem(data, size, "publish", strlen("publish"))) remove_names();
    if (memmem(data, size, "add_model", strlen("add_model"))) remove_models();
    return 0;
}
