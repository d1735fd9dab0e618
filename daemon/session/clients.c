#include "daemon/session/clients.h"

#include "daemon/admin/metrics.h"
#include "daemon/handlers/bells.h"
#include "daemon/handlers/steps.h"
#include "daemon/log.h"
#include "daemon/memory/names.h"
#include "daemon/recovery/handover.h"
#include "daemon/session/requests.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A local connection does not drop by accident, so its lease covers one redial and no more. */
enum { LOCAL_LEASE_MS = 500, DEFAULT_PRIORITY = 1 };

const char *const priority_names[] = {"low", "normal", "high", NULL};
static const int priority_weights[] = {1, 4, 16};

/* In a time that does not tell where they differ. */
static bool same_secret(const void *given, size_t given_size, const void *known, size_t size) {
    const uint8_t *a = given, *b = known;
    unsigned difference = given_size != size;
    for (size_t i = 0; i < given_size; i++) difference |= a[i] ^ b[i % size];
    return difference == 0;
}

client *client_with_id(engine *e, uint64_t id) {
    client *c;
    HASH_FIND(hh, e->clients, &id, sizeof id, c);
    return c && !c->closing ? c : NULL;
}

/* A token is the client's id followed by random bytes. */
dcd_code client_identify(engine *e, const wire_value *message, client **found, dcd_error *error) {
    wire_bytes token = {"", 0};
    uint64_t id = 0;
    TRY(wire_get_bytes(message, "token", WIRE_REQUIRED, &token, error));
    if (token.size == WIRE_TOKEN_BYTES) memcpy(&id, token.data, sizeof id);
    *found = client_with_id(e, id);
    if (*found && same_secret(token.data, token.size, (*found)->token, WIRE_TOKEN_BYTES))
        return DCD_OK;
    return fail(error, DCD_EXPIRED,
                "the daemon knows no client with this token: it said bye, outlived its lease, was "
                "evicted or belongs to another daemon; its buffers are gone");
}

static void on_process_exit(uv_poll_t *watch, int status, int events) {
    (void)status, (void)events;
    client_close(watch->data, "its process exited");
}

/* `identity` has the fields up to `slot`, and `process_fd`, which is taken on success. */
static dcd_code client_add(const client *identity, client **added, dcd_error *error) {
    engine *e = identity->engine;
    client *c = malloc(sizeof *c);
    window_entry *window = calloc(e->settings.queue_depth, sizeof *window);
    lane *l = c && window ? lane_create(e->scheduler, identity->slot,
                                        priority_weights[identity->priority], &c->usage)
                          : NULL;
    if (!l) {
        free(window);
        free(c);
        return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a client");
    }
    memcpy(c, identity, sizeof *c);
    c->lane = l;
    c->window = window;
    c->seen_ns = now_ns();
    c->next_seq = c->oldest_seq = e->journal.ledger->clients[c->slot].next_seq;
    if (c->process_fd >= 0 && uv_poll_init(&e->loop, &c->process_watch, c->process_fd) != 0)
        close_fd(&c->process_fd);
    c->process_watch.data = c;
    if (c->process_fd >= 0) uv_poll_start(&c->process_watch, UV_READABLE, on_process_exit);
    metrics_add_client(c);
    e->slots[c->slot] = c;
    HASH_ADD(hh, e->clients, id, sizeof c->id, c);
    *added = c;
    return DCD_OK;
}

static void record_client(const client *c, bool with_handover) {
    wire_writer record;
    record_begin(&record, "client");
    wire_put_uint(&record, "slot", (uint64_t)c->slot);
    wire_put_bytes(&record, "token", c->token, sizeof c->token);
    wire_put_text(&record, "name", c->name);
    wire_put_text(&record, "priority", priority_names[c->priority]);
    wire_put_uint(&record, "uid", c->who.uid);
    wire_put_uint(&record, "pid", (uint64_t)c->who.pid);
    if (with_handover) handover_put(c, &record);
    journal_put(&c->engine->journal, c->id, &record, c->process_fd, -1);
}

void clients_hand_over(engine *e) {
    for (const client *c = e->clients; c; c = c->hh.next)
        if (!c->closing) record_client(c, true);
}

/* The fields that a hello and a record share. */
static dcd_code read_profile(const wire_value *map, client *identity, dcd_error *error) {
    wire_bytes label = {"", 0};
    identity->priority = DEFAULT_PRIORITY;
    TRY(wire_get_choice(map, "priority", WIRE_OPTIONAL, priority_names, &identity->priority,
                        error));
    TRY(wire_get_text(map, "name", WIRE_OPTIONAL, &label, error));
    if (label.size > WIRE_MAX_CLIENT_NAME)
        return fail(error, DCD_BAD_ARGUMENT, "a client's name may have at most %d bytes",
                    WIRE_MAX_CLIENT_NAME);
    memcpy(identity->name, label.data, label.size);
    return DCD_OK;
}

static dcd_code client_create(engine *e, peer who, const wire_value *message, client **created,
                              dcd_error *error) {
    client identity = {.engine = e, .who = who, .process_fd = -1};
    wire_bytes auth = {"", 0};
    TRY(wire_get_text(message, "auth", WIRE_OPTIONAL, &auth, error));
    const char *token = e->credentials.token;
    if (!who.local && token && !same_secret(auth.data, auth.size, token, strlen(token)))
        return fail(error, DCD_DENIED, "%s: this daemon has a --token-file",
                    auth.size ? "the token is wrong" : "no token was given");
    TRY(read_profile(message, &identity, error));
    while ((uint64_t)identity.slot < e->settings.max_clients && e->slots[identity.slot])
        identity.slot++;
    if ((uint64_t)identity.slot == e->settings.max_clients)
        return fail(error, DCD_LIMIT, "there are %d clients, which is --max-clients",
                    identity.slot);

    identity.id = journal_new_id(&e->journal);
    if (getrandom(identity.token, sizeof identity.token, 0) != sizeof identity.token)
        return fail(error, DCD_IO, "the system gives no random bytes for a token");
    memcpy(identity.token, &identity.id, sizeof identity.id);
    e->journal.ledger->clients[identity.slot].next_seq = 1;
    e->journal.ledger->clients[identity.slot].next_step = 1;
    /* A connection alone does not tell of a death: a forked child may hold it open. */
    if (who.pid > 0) identity.process_fd = (int)syscall(SYS_pidfd_open, who.pid, 0);
    if (who.pid > 0 && identity.process_fd < 0 && errno == ESRCH)
        return fail(error, DCD_EXPIRED, "the process that made this connection has exited");
    const dcd_code code = client_add(&identity, created, error);
    if (code == DCD_OK)
        record_client(*created, false);
    else
        close_fd(&identity.process_fd);
    return code;
}

static void put_features(const engine *e, bool local, wire_writer *reply) {
    const bool imports = local && !e->settings.no_imports;
    wire_open_list(reply, "features");
    if (local) wire_put_text(reply, NULL, "descriptors");
    if (local) wire_put_text(reply, NULL, "doorbells");
    if (imports) wire_put_text(reply, NULL, "descriptor_imports");
    if (imports && e->device.ipc_imports) wire_put_text(reply, NULL, "ipc_imports");
    wire_close(reply);
}

dcd_code client_hello(engine *e, const exchange *x, const wire_value *message, wire_writer *reply,
                      dcd_error *error) {
    uint64_t version = 0;
    TRY(wire_get_uint(message, "version", WIRE_REQUIRED, &version, error));
    if (version == 0)
        return fail(error, DCD_UNSUPPORTED, "this daemon speaks versions 1 to %d", WIRE_VERSION);
    if (version <= WIRE_VERSION) /* a later version may say more */
        TRY(wire_only(message, "type version name priority auth token", error));
    const peer who = exchange_peer(x);
    /* A closed pipe has no credentials, so a local peer would pass for a remote one. */
    if (!pipe_is_open(exchange_pipe(x))) return fail(error, DCD_DISCONNECTED, "the peer hung up");
    client *c;
    if (wire_find(message, "token"))
        TRY(client_identify(e, message, &c, error));
    else
        TRY(client_create(e, who, message, &c, error));
    c->pipe = exchange_pipe(x);
    c->seen_ns = now_ns();

    wire_put_uint(reply, "version", WIRE_VERSION);
    wire_put_bytes(reply, "token", c->token, sizeof c->token);
    wire_put_uint(reply, "client", c->id);
    wire_put_uint(reply, "next_seq", c->next_seq);
    wire_put_uint(reply, "lease_ms", c->who.local ? LOCAL_LEASE_MS : e->settings.lease_ms);
    put_features(e, who.local, reply);
    engine_describe(e, reply);
    return DCD_OK;
}

static void on_lane_closed(job *j) {
    client *c = (client *)((char *)j - offsetof(client, close_job));
    c->lane = NULL;
    client_settle(c);
}

void client_close(client *c, const char *reason) {
    if (c->closing) return;
    engine *e = c->engine;
    if (reason && (c->buffers || c->active))
        log_line("closing client %" PRIu64 " '%s': %s", c->id, c->name, reason);
    c->closing = true;
    journal_send(&e->journal, FRAME_DELETE, c->id);
    if (c->process_fd >= 0) uv_poll_stop(&c->process_watch);
    dcd_error error;
    error_format(&error, DCD_EXPIRED, "the client was closed: %s", reason ? reason : "it said bye");
    requests_fail_waiting(c, &error);
    /* Work in flight has pinned what it uses, but a barrier needs the client to itself. */
    if (!c->at_barrier) buffers_disown_all(c);
    c->close_job = (job){.kind = JOB_CLOSE_LANE, .lane = c->lane, .done = on_lane_closed};
    scheduler_submit(e->scheduler, &c->close_job);
}

static void free_client(uv_handle_t *watch) {
    client *c = watch->data;
    close_fd(&c->process_fd);
    free(c);
}

static void let_go_of_everything(client *c) {
    c->emptied = true;
    bells_forget_client(c);
    steps_forget_client(c);
    names_drop_staged(c);
    buffers_disown_all(c);
    slabs_forget_client(c);
    for (int i = 0; i < MAX_DEPOSITS; i++)
        if (c->deposits[i].ticket) close_fd(&c->deposits[i].memory.fd);
}

void client_settle(client *c) {
    if (c->freeing && c->slabs_releasing == 0) {
        request *r = c->freeing;
        c->freeing = NULL;
        request_finish(r, DCD_OK, NULL); /* which settles the client again */
        return;
    }
    requests_pump(c);
    if (!c->closing || c->lane || c->active > 0) return;
    if (!c->emptied) let_go_of_everything(c);
    if (c->slabs_releasing > 0) return;

    if (c->farewell) exchange_answer(c->farewell, NULL, DCD_OK, NULL);
    requests_forget_client(c);
    metrics_remove_client(c);
    c->engine->slots[c->slot] = NULL;
    HASH_DEL(c->engine->clients, c);
    if (c->process_fd >= 0)
        uv_close((uv_handle_t *)&c->process_watch, free_client);
    else
        free(c);
}

static void check_lease(client *c, uint64_t now) {
    /* After a restart, a local client need not speak up: its process shows that it lives. */
    const bool restored = c->pipe.id == 0;
    if (restored ? c->process_fd >= 0 : pipe_is_open(c->pipe)) {
        c->seen_ns = now;
        requests_check_gap(c, now);
        return;
    }
    c->gap_since_ns = 0;
    const uint64_t lease_ms =
        c->who.local && !restored ? LOCAL_LEASE_MS : c->engine->settings.lease_ms;
    if (now - c->seen_ns > lease_ms * NS_PER_MS) client_close(c, "its connection is gone");
}

void clients_tick(engine *e, uint64_t now) {
    for (client *c = e->clients; c; c = c->hh.next)
        if (!c->closing) check_lease(c, now);
}

dcd_code client_of_record(engine *e, const wire_value *record, client **found, dcd_error *error) {
    uint64_t id = 0;
    TRY(wire_get_uint(record, "client", WIRE_REQUIRED, &id, error));
    *found = client_with_id(e, id);
    return *found ? DCD_OK : fail(error, DCD_BAD_HANDLE, "its client is gone");
}

dcd_code client_restore(engine *e, uint64_t id, const wire_value *record, int *process_fd,
                        dcd_error *error) {
    client identity = {.id = id, .engine = e, .process_fd = *process_fd};
    uint64_t slot = 0, uid = 0, pid = 0;
    wire_bytes token = {"", 0};
    TRY(read_profile(record, &identity, error));
    TRY(wire_get_uint(record, "slot", WIRE_REQUIRED, &slot, error));
    TRY(wire_get_uint(record, "uid", WIRE_REQUIRED, &uid, error));
    TRY(wire_get_uint(record, "pid", WIRE_REQUIRED, &pid, error));
    TRY(wire_get_bytes(record, "token", WIRE_REQUIRED, &token, error));
    if (slot >= e->settings.max_clients || token.size != sizeof identity.token)
        return fail(error, DCD_UNSUPPORTED, "its slot or token does not fit this engine");
    struct pollfd exited = {*process_fd, POLLIN, 0};
    if (poll(&exited, 1, 0) > 0) return fail(error, DCD_BAD_HANDLE, "its process exited");
    identity.slot = (int)slot;
    identity.who = (peer){(uid_t)uid != REMOTE_UID, (uid_t)uid, (pid_t)pid};
    memcpy(identity.token, token.data, token.size);
    client *c;
    TRY(client_add(&identity, &c, error));
    *process_fd = -1;
    if (handover_take(c, record)) record_client(c, false);
    return DCD_OK;
}
