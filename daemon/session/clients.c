#include "daemon/session/clients.h"

#include "daemon/log.h"
#include "daemon/memory/emptying.h"
#include "daemon/session/handover.h"
#include "proto/nng/mend.h"
#include "proto/wire/secret.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A local connection does not drop by accident, so its lease covers one redial and no more. Stock
 * nng waits up to a second before that. */
enum { LOCAL_LEASE_MS = 1500, DEFAULT_PRIORITY = 1 };

const char *const priority_names[] = {"low", "normal", "high", NULL};
static const int priority_weights[] = {1, 4, 16};

dcd_code clients_open(client_table *t, dcd_error *error) {
    t->opened_ns = now_ns();
    t->slots = calloc(t->dispatcher->settings->max_clients, sizeof(client *));
    return t->slots ? DCD_OK : fail(error, DCD_OUT_OF_MEMORY, "no host memory for clients");
}

void clients_destroy(client_table *t) { free(t->slots); }

client *client_with_id(const client_table *t, uint64_t id) {
    client *c;
    HASH_FIND(hh, t->by_id, &id, sizeof id, c);
    return c && !c->closing ? c : NULL;
}

/* A token is the client's id followed by random bytes. */
dcd_code client_identify(const client_table *t, const wire_value *message, client **found,
                         dcd_error *error) {
    wire_bytes token = {"", 0};
    uint64_t id = 0;
    TRY(wire_get_bytes(message, "token", WIRE_REQUIRED, &token, error));
    if (token.size == WIRE_TOKEN_BYTES) memcpy(&id, token.data, sizeof id);
    *found = client_with_id(t, id);
    if (*found && same_secret(token.data, token.size, (*found)->token, WIRE_TOKEN_BYTES))
        return DCD_OK;
    return fail(error, DCD_EXPIRED,
                "the daemon knows no client with this token: it said bye, outlived its lease, was "
                "evicted or belongs to another daemon; its buffers are gone");
}

static void on_process_exit(uv_poll_t *watch, int status, int events) {
    (void)status, (void)events;
    client *c = watch->data;
    c->account.unmapped = true;
    client_close(c, "its process exited");
}

static void watch_process(client *c) {
    if (c->process_fd >= 0 &&
        uv_poll_init(c->table->dispatcher->loop, &c->process_watch, c->process_fd) != 0)
        close_fd(&c->process_fd);
    c->process_watch.data = c;
    if (c->process_fd >= 0) uv_poll_start(&c->process_watch, UV_READABLE, on_process_exit);
}

static void free_client(uv_handle_t *watch) {
    client *c = watch->data;
    close_fd(&c->process_fd);
    free(c);
}

/* Called when something that the client may be waiting for has ended. May free it. */
static void settle(client *c) {
    client_table *t = c->table;
    if (!queue_continue(&c->queue)) return; /* it has settled the client itself */
    if (!c->closing || c->lane || c->queue.active > 0) return;
    if (!c->emptied) {
        c->emptied = true;
        t->events.emptied(t->events.context, c);
    }
    if (!account_empty(&c->account)) return;
    slabs_forget_account(&c->account);
    if (c->account.slabs_releasing > 0) return;

    if (c->farewell) exchange_answer(c->farewell, NULL, DCD_OK, NULL);
    t->events.gone(t->events.context, c);
    queue_destroy(&c->queue);
    account_close(&c->account);
    t->slots[c->slot] = NULL;
    HASH_DEL(t->by_id, c);
    if (c->process_fd >= 0)
        uv_close((uv_handle_t *)&c->process_watch, free_client);
    else
        free(c);
}

static void on_released(void *context) { settle(context); }

/* False, with nothing left to undo, if memory ran out. */
static bool open_parts(client *c) {
    client_table *t = c->table;
    c->queue =
        (request_queue){.dispatcher = t->dispatcher,
                        .client = c,
                        .account = &c->account,
                        .usage = &c->usage,
                        .started_before = &t->heap->journal->ledger->clients[c->slot].next_seq,
                        .settle = settle};
    if (!queue_open(&c->queue)) return false;
    account_open(&c->account, t->heap, c->id, on_released, c);
    if (t->events.opened(t->events.context, c)) {
        c->lane = c->queue.lane =
            lane_create(t->dispatcher->scheduler, c->slot, client_weight(c), &c->usage);
        if (c->lane) return true;
        t->events.gone(t->events.context, c);
    }
    account_close(&c->account);
    queue_destroy(&c->queue);
    return false;
}

/* `identity` has the fields up to `slot`, and `process_fd`, which is taken on success. */
static dcd_code client_add(const client *identity, client **added, dcd_error *error) {
    client_table *t = identity->table;
    client *c = malloc(sizeof *c);
    if (c) memcpy(c, identity, sizeof *c);
    if (!c || !open_parts(c)) {
        free(c);
        return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a client");
    }
    c->seen_ns = now_ns();
    watch_process(c);
    t->slots[c->slot] = c;
    HASH_ADD(hh, t->by_id, id, sizeof c->id, c);
    *added = c;
    return DCD_OK;
}

/* With a handover if a drain began. */
static void record_client(const client *c, uint64_t drain_began_ns) {
    wire_writer record;
    record_begin(&record, "client");
    wire_put_uint(&record, "slot", (uint64_t)c->slot);
    wire_put_bytes(&record, "token", c->token, sizeof c->token);
    wire_put_text(&record, "name", c->name);
    wire_put_text(&record, "priority", priority_names[c->priority]);
    wire_put_uint(&record, "uid", c->who.uid);
    wire_put_uint(&record, "pid", (uint64_t)c->who.pid);
    if (drain_began_ns) {
        /* A client that has stopped reading needs all its replies. */
        const bool stuck = transport_backed_up(c->table->transport, c->pipe);
        handover_put(&c->queue.window, stuck ? 0 : HASH_COUNT(c->table->by_id), drain_began_ns,
                     &record);
    }
    journal_put(c->table->heap->journal, c->id, &record, c->process_fd, -1);
}

void clients_hand_over(const client_table *t, uint64_t drain_began_ns) {
    for (const client *c = t->by_id; c; c = c->hh.next)
        if (!c->closing) record_client(c, drain_began_ns);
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

static bool has_exited(int process_fd) {
    return poll(&(struct pollfd){process_fd, POLLIN, 0}, 1, 0) > 0;
}

/* A connection alone does not tell of a death: a forked child may hold it open. */
static dcd_code find_process(client *identity, nng_pipe pipe, dcd_error *error) {
    const pid_t pid = identity->who.pid;
    int *fd = &identity->process_fd;
    if (!identity->who.local) return DCD_OK;
    *fd = pid > 0 ? (int)syscall(SYS_pidfd_open, pid, 0) : pipe_peer_process(pipe);
    if (*fd >= 0 ? !has_exited(*fd) : errno != ESRCH && errno != EINVAL) return DCD_OK;
    close_fd(fd);
    return fail(error, DCD_EXPIRED, "the process that made this connection has exited");
}

dcd_code client_create(client_table *t, nng_pipe pipe, const wire_value *hello, client **created,
                       dcd_error *error) {
    client identity = {.table = t, .who = pipe_peer(pipe), .process_fd = -1};
    if (!pipe_is_open(pipe)) /* and so had no credentials */
        return fail(error, DCD_DISCONNECTED, "the peer hung up");
    TRY(read_profile(hello, &identity, error));
    while ((uint64_t)identity.slot < t->dispatcher->settings->max_clients &&
           t->slots[identity.slot])
        identity.slot++;
    if ((uint64_t)identity.slot == t->dispatcher->settings->max_clients)
        return fail(error, DCD_LIMIT, "there are %d clients, which is --max-clients",
                    identity.slot);

    identity.id = journal_new_id(t->heap->journal);
    if (getrandom(identity.token, sizeof identity.token, 0) != sizeof identity.token)
        return fail(error, DCD_IO, "the system gives no random bytes for a token");
    memcpy(identity.token, &identity.id, sizeof identity.id);
    t->heap->journal->ledger->clients[identity.slot].next_seq = 1;
    t->heap->journal->ledger->clients[identity.slot].next_step = 1;
    TRY(find_process(&identity, pipe, error));
    const dcd_code code = client_add(&identity, created, error);
    if (code != DCD_OK) {
        close_fd(&identity.process_fd);
        return code;
    }
    progress_reset(&t->progress.slots[identity.slot], 1);
    queue_start_at(&(*created)->queue, &t->progress.slots[identity.slot], 1);
    record_client(*created, 0);
    return DCD_OK;
}

/* In a record of its own, since the client's has its descriptors for good. */
dcd_code client_adopt_process(client *c, int *fd, dcd_error *error) {
    if (c->process_fd >= 0) return DCD_OK;
    c->process_fd = *fd;
    *fd = -1;
    watch_process(c);
    if (c->process_fd < 0) return fail(error, DCD_BAD_ARGUMENT, "watch needs a pidfd");
    wire_writer record;
    c->process_id = journal_new_id(c->table->heap->journal);
    record_begin(&record, "process");
    wire_put_uint(&record, "client", c->id);
    journal_put(c->table->heap->journal, c->process_id, &record, c->process_fd, -1);
    return DCD_OK;
}

void client_heard(client *c, const exchange *x) {
    c->seen_ns = now_ns();
    if (exchange_pipe(x).id == c->pipe.id || !pipe_is_open(exchange_pipe(x))) return;
    c->pipe = exchange_pipe(x);
    exchange_recognise(x);
}

int client_weight(const client *c) { return priority_weights[c->priority]; }

uint64_t client_lease_ms(const client *c) {
    return c->who.local ? LOCAL_LEASE_MS : c->table->dispatcher->settings->lease_ms;
}

static void on_lane_closed(job *j) {
    client *c = (client *)((char *)j - offsetof(client, close_job));
    c->lane = c->queue.lane = NULL;
    settle(c);
}

void client_close(client *c, const char *reason) {
    if (c->closing) return;
    client_table *t = c->table;
    if (reason && (c->account.buffers || c->queue.active))
        log_line("closing client %" PRIu64 " '%s': %s", c->id, c->name, reason);
    c->closing = c->account.closing = true;
    journal_send(t->heap->journal, FRAME_DELETE, c->id);
    if (c->process_id) journal_send(t->heap->journal, FRAME_DELETE, c->process_id);
    if (c->process_fd >= 0) uv_poll_stop(&c->process_watch);
    dcd_error error;
    error_format(&error, DCD_EXPIRED, "the client was closed: %s", reason ? reason : "it said bye");
    queue_close(&c->queue, &error);
    t->events.closing(t->events.context, c);
    /* Work in flight has pinned what it uses, but a barrier needs the client to itself. */
    if (!c->queue.at_barrier) account_empty(&c->account);
    c->close_job = (job){.kind = JOB_CLOSE_LANE, .lane = c->lane, .done = on_lane_closed};
    scheduler_submit(t->dispatcher->scheduler, &c->close_job);
}

static void check_lease(client *c, uint64_t now) {
    const bool restored = c->pipe.id == 0;
    const bool connected = (!restored && pipe_is_open(c->pipe)) ||
                           strangers_expect(transport_strangers(c->table->transport), c->who);
    /* After a restart, a local client need not speak up: its process shows that it lives. */
    if (connected || (restored && c->process_fd >= 0)) {
        c->seen_ns = now;
        queue_check_gap(&c->queue, now);
        return;
    }
    c->queue.gap_since_ns = 0;
    const uint64_t lease_ms =
        restored ? c->table->dispatcher->settings->lease_ms : client_lease_ms(c);
    if (now - c->seen_ns > lease_ms * NS_PER_MS) client_close(c, "its connection is gone");
}

void clients_tick(client_table *t, uint64_t now) {
    for (client *c = t->by_id; c; c = c->hh.next)
        if (!c->closing) check_lease(c, now);
}

dcd_code client_of_record(const client_table *t, const wire_value *record, client **found,
                          dcd_error *error) {
    uint64_t id = 0;
    TRY(wire_get_uint(record, "client", WIRE_REQUIRED, &id, error));
    *found = client_with_id(t, id);
    return *found ? DCD_OK : fail(error, DCD_BAD_HANDLE, "its client is gone");
}

dcd_code client_restore(void *context, frame *stored, const wire_value *record, dcd_error *error) {
    client_table *t = context;
    int *process_fd = &stored->fds[0];
    client identity = {.id = stored->key, .table = t, .process_fd = *process_fd};
    uint64_t slot = 0, uid = 0, pid = 0;
    wire_bytes token = {"", 0};
    TRY(read_profile(record, &identity, error));
    TRY(wire_get_uint(record, "slot", WIRE_REQUIRED, &slot, error));
    TRY(wire_get_uint(record, "uid", WIRE_REQUIRED, &uid, error));
    TRY(wire_get_uint(record, "pid", WIRE_REQUIRED, &pid, error));
    TRY(wire_get_bytes(record, "token", WIRE_REQUIRED, &token, error));
    if (slot >= t->dispatcher->settings->max_clients || token.size != sizeof identity.token)
        return fail(error, DCD_UNSUPPORTED, "its slot or token does not fit this engine");
    if (has_exited(*process_fd)) return fail(error, DCD_BAD_HANDLE, "its process exited");
    identity.slot = (int)slot;
    identity.who = (peer){(uid_t)uid != REMOTE_UID, (uid_t)uid, (pid_t)pid};
    memcpy(identity.token, token.data, token.size);
    client *c;
    TRY(client_add(&identity, &c, error));
    *process_fd = -1;
    c->unheard_since_ns = t->opened_ns;
    c->handed_over = handover_take(&c->queue.window, record, &c->unheard_since_ns);
    return DCD_OK;
}

dcd_code client_restore_process(void *table, frame *stored, const wire_value *record,
                                dcd_error *error) {
    client *c;
    TRY(client_of_record(table, record, &c, error));
    c->process_id = stored->key;
    c->process_fd = stored->fds[0];
    stored->fds[0] = -1;
    watch_process(c);
    return DCD_OK;
}

dcd_code clients_end_restore(client_table *t, dcd_error *error) {
    TRY(progress_open(&t->progress, t->heap->journal, error));
    for (client *c = t->by_id; c; c = c->hh.next) {
        progress *p = &t->progress.slots[c->slot];
        queue_start_at(&c->queue, p,
                       progress_take_over(p, c->queue.window.next_seq, c->handed_over));
    }
    return DCD_OK;
}

void clients_forget_handovers(client_table *t) {
    for (client *c = t->by_id; c; c = c->hh.next) {
        if (c->handed_over) record_client(c, 0);
        c->handed_over = false;
    }
}
