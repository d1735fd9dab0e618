#include "daemon/handlers/bells.h"

#include "daemon/host.h"
#include "kernels/memfd.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>

typedef struct bell {
    doorbell doorbell;
    uint64_t id;
    int unclaimed[MAX_PASSED_FDS]; /* the page, and the client's end of the wake socket */
    job add_job;
    struct bell *prev, *next;
} bell;

static bell *bell_create(uint64_t id) {
    bell *b = calloc(1, sizeof *b);
    if (!b) return NULL;
    b->id = id;
    b->doorbell.wake_fd = b->unclaimed[0] = b->unclaimed[1] = -1;
    return b;
}

static void discard(bell *b) {
    if (b->doorbell.page) munmap(b->doorbell.page, DOORBELL_BYTES);
    close_fd(&b->doorbell.wake_fd);
    for (int i = 0; i < MAX_PASSED_FDS; i++) close_fd(&b->unclaimed[i]);
    free(b);
}

static dcd_code add_bell(client *c, bell *b, int page_fd, dcd_error *error) {
    char *page;
    TRY(sealed_memfd_map(page_fd, DOORBELL_BYTES, &page, error));
    b->doorbell.page = (doorbell_page *)page;
    DL_APPEND(c->holdings->bells, b);
    c->holdings->bell_count++;
    return DCD_OK;
}

static void start_listening(const services *s, client *c, bell *b) {
    b->add_job = (job){.kind = JOB_ADD_DOORBELL, .lane = c->lane, .doorbell = &b->doorbell};
    scheduler_submit(s->scheduler, &b->add_job);
}

/* A socket that is closed with bytes unread gives its peer a reset, not an end of file. */
static void empty_wake_socket(int fd) {
    char bytes[4096];
    shutdown(fd, SHUT_RD); /* so that the client cannot keep this loop going */
    while (recv(fd, bytes, sizeof bytes, MSG_DONTWAIT) > 0) continue;
}

static void drop(const services *s, client *c, bell *b) {
    empty_wake_socket(b->doorbell.wake_fd);
    journal_send(s->journal, FRAME_DELETE, b->id);
    DL_DELETE(c->holdings->bells, b);
    c->holdings->bell_count--;
    discard(b);
}

static dcd_code open_bell(client *c, bell *b, dcd_error *error) {
    int ends[2];
    TRY(sealed_memfd_create("decoded-doorbell", DOORBELL_BYTES, &b->unclaimed[0], error));
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return fail_errno(error, "cannot make a doorbell's socket");
    b->doorbell.wake_fd = ends[0];
    b->unclaimed[1] = ends[1];
    TRY(admit_fd(ends[1], error));
    return add_bell(c, b, b->unclaimed[0], error);
}

dcd_code handle_doorbell(request *r, dcd_error *error) {
    const services *s = r->services;
    client *c = r->client;
    TRY(request_must_be_local(r, "doorbells", error));
    if (c->holdings->bell_count >= s->settings->max_doorbells)
        return fail(error, DCD_LIMIT,
                    "the client has %" PRIu64 " doorbells, which is --max-doorbells",
                    c->holdings->bell_count);
    bell *b = bell_create(journal_new_id(s->journal));
    if (!b) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a doorbell");
    const dcd_code code = open_bell(c, b, error);
    if (code != DCD_OK) {
        discard(b);
        return code;
    }
    start_listening(s, c, b);
    wire_writer record;
    record_begin(&record, "doorbell");
    wire_put_uint(&record, "client", c->id);
    journal_put(s->journal, b->id, &record, b->unclaimed[0], b->doorbell.wake_fd);
    wire_put_uint(&r->reply, "doorbell", b->id);
    return DCD_OK;
}

static dcd_code find(const client *c, uint64_t handle, bell **found, dcd_error *error) {
    LL_SEARCH_SCALAR(c->holdings->bells, *found, id, handle);
    if (*found) return DCD_OK;
    return fail(error, DCD_BAD_HANDLE, "this client has no doorbell %" PRIu64, handle);
}

dcd_code bell_hand_out(client *c, uint64_t handle, int fds[MAX_PASSED_FDS], dcd_error *error) {
    bell *b;
    TRY(find(c, handle, &b, error));
    if (b->unclaimed[0] < 0)
        return fail(error, DCD_BAD_HANDLE,
                    "doorbell %" PRIu64 " is already open, or was made by an earlier engine",
                    handle);
    for (int i = 0; i < MAX_PASSED_FDS; i++) {
        fds[i] = b->unclaimed[i];
        b->unclaimed[i] = -1;
    }
    return DCD_OK;
}

static dcd_code on_removed(request *r, dcd_error *error) {
    (void)error;
    drop(r->services, r->client, (bell *)r->job.doorbell);
    return DCD_OK;
}

dcd_code handle_close_doorbell(request *r, dcd_error *error) {
    uint64_t handle = 0;
    bell *b;
    TRY(wire_get_uint(r->fields, "doorbell", WIRE_REQUIRED, &handle, error));
    TRY(find(r->client, handle, &b, error));
    r->job.doorbell = &b->doorbell;
    request_submit(r, JOB_REMOVE_DOORBELL, on_removed);
    return DCD_OK;
}

void bells_forget_client(const services *s, client *c) {
    bell *b, *next;
    DL_FOREACH_SAFE (c->holdings->bells, b, next) drop(s, c, b);
}

dcd_code bell_restore(void *context, frame *stored, const wire_value *record, dcd_error *error) {
    const services *s = context;
    int *fds = stored->fds;
    client *c;
    TRY(client_of_record(s->clients, record, &c, error));
    bell *b = bell_create(stored->key);
    if (!b) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a doorbell");
    b->doorbell.wake_fd = fds[1];
    fds[1] = -1;
    b->doorbell.unheard_since_ns = c->unheard_since_ns;
    const dcd_code code = add_bell(c, b, fds[0], error);
    if (code != DCD_OK) discard(b);
    return code;
}

void bells_end_restore(const services *s) {
    for (client *c = s->clients->by_id; c; c = c->hh.next)
        for (bell *b = c->holdings->bells; b; b = b->next) start_listening(s, c, b);
}
