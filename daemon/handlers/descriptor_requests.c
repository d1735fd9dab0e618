#include "daemon/handlers/descriptor_requests.h"

#include "daemon/handlers/bells.h"
#include "daemon/host.h"
#include "daemon/memory/mappings.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

static const char *const kinds[] = {"device", "memfd", NULL}; /* by memory_kind */

static dcd_code check_mappable(const client *c, const buffer *b, dcd_error *error) {
    const pool from = b->slab->pool;
    if (b->owner == &c->account &&
        (from == POOL_DEVICE || from == POOL_HOST || from == POOL_TRANSFER))
        return DCD_OK;
    if (from == POOL_MAPPABLE_WEIGHTS && b->sealed && b->publisher == c->who.uid) return DCD_OK;
    return fail(error, DCD_DENIED,
                "buffer %" PRIu64 " cannot be mapped: only a client's own device and host buffers "
                "can, and what its user published as mappable",
                b->id);
}

static dcd_code handle_map(const services *s, client *c, passing *p, dcd_error *error) {
    uint64_t handle = 0;
    buffer *b;
    bool until_unmap = false;
    TRY(wire_only(p->fields, "type token buffer until_unmap", error));
    TRY(wire_get_bool(p->fields, "until_unmap", WIRE_OPTIONAL, &until_unmap, error));
    TRY(wire_get_uint(p->fields, "buffer", WIRE_REQUIRED, &handle, error));
    TRY(buffer_find(s->heap, &c->account, handle, &b, error));
    TRY(check_mappable(c, b, error));
    const slab_mapping *mapping = &b->slab->mapping;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", mapping->fd);
    p->sent[0] = b->sealed && mapping->host ? open(path, O_RDONLY | O_CLOEXEC)
                                            : fcntl(mapping->fd, F_DUPFD_CLOEXEC, 0);
    if (p->sent[0] < 0) return fail_errno(error, "cannot pass the slab's descriptor");
    if (b->sealed && until_unmap) TRY(mapping_begin(&c->account, b, error));
    if (b->sealed && !until_unmap) slab_gain_readers(b->slab);
    wire_put_uint(&p->reply, "slab", b->slab->id);
    wire_put_uint(&p->reply, "slab_size", mapping->size);
    wire_put_uint(&p->reply, "offset", b->offset);
    wire_put_uint(&p->reply, "size", b->size);
    wire_put_text(&p->reply, "kind", kinds[mapping->host ? MEMORY_HOST : MEMORY_DEVICE]);
    wire_put_bool(&p->reply, "writable", !b->sealed);
    return DCD_OK;
}

static dcd_code handle_unmap(const services *s, client *c, passing *p, dcd_error *error) {
    (void)s;
    uint64_t handle = 0;
    TRY(wire_only(p->fields, "type token buffer", error));
    TRY(wire_get_uint(p->fields, "buffer", WIRE_REQUIRED, &handle, error));
    mapping_end(&c->account, handle);
    return DCD_OK;
}

static dcd_code handle_deposit(const services *s, client *c, passing *p, dcd_error *error) {
    uint64_t size = 0;
    int kind = 0;
    TRY(wire_only(p->fields, "type token size kind", error));
    TRY(wire_get_uint(p->fields, "size", WIRE_REQUIRED, &size, error));
    TRY(wire_get_choice(p->fields, "kind", WIRE_REQUIRED, kinds, &kind, error));
    if (p->received[0] < 0)
        return fail(error, DCD_BAD_MESSAGE, "deposit came without a descriptor");
    TRY(admit_fd(p->received[0], error));
    deposit *d = &c->holdings->deposits[c->holdings->deposits_made++ % MAX_DEPOSITS];
    if (d->ticket) close_fd(&d->memory.fd);
    d->ticket = journal_new_id(s->journal);
    /* On the CPU the two kinds are one, and all of it is host memory that the limits must count. */
    if (is_cpu_backend(s->api)) kind = MEMORY_HOST;
    d->memory = (slab_mapping){.fd = p->received[0], .kind = (memory_kind)kind, .size = size};
    p->received[0] = -1;
    wire_put_uint(&p->reply, "descriptor", d->ticket);
    return DCD_OK;
}

static dcd_code handle_open_doorbell(const services *s, client *c, passing *p, dcd_error *error) {
    (void)s;
    uint64_t handle = 0;
    TRY(wire_only(p->fields, "type token doorbell", error));
    TRY(wire_get_uint(p->fields, "doorbell", WIRE_REQUIRED, &handle, error));
    return bell_hand_out(c, handle, p->sent, error);
}

static dcd_code handle_watch(const services *s, client *c, passing *p, dcd_error *error) {
    (void)s;
    TRY(wire_only(p->fields, "type token", error));
    return client_adopt_process(c, &p->received[0], error);
}

dcd_code handle_descriptor_request(void *context, passing *p, dcd_error *error) {
    const services *s = context;
    client *c;
    static const char *const types[] = {"map", "unmap", "deposit", "open_doorbell", "watch", NULL};
    static dcd_code (*const handlers[])(const services *, client *, passing *, dcd_error *) = {
        handle_map, handle_unmap, handle_deposit, handle_open_doorbell, handle_watch};
    int type = 0;
    TRY(wire_get_choice(p->fields, "type", WIRE_REQUIRED, types, &type, error));
    TRY(client_identify(s->clients, p->fields, &c, error));
    if (!c->who.local)
        return fail(error, DCD_UNSUPPORTED,
                    "descriptors are for local clients, and this one is on TCP");
    return handlers[type](s, c, p, error);
}

dcd_code deposit_take(client *c, uint64_t ticket, slab_mapping *memory, dcd_error *error) {
    for (deposit *d = c->holdings->deposits; ticket && d < c->holdings->deposits + MAX_DEPOSITS;
         d++) {
        if (d->ticket != ticket) continue;
        *memory = d->memory;
        d->ticket = 0;
        return DCD_OK;
    }
    return fail(error, DCD_BAD_HANDLE, "this client has no deposited descriptor %" PRIu64, ticket);
}

void deposits_forget_client(client *c) {
    for (deposit *d = c->holdings->deposits; d < c->holdings->deposits + MAX_DEPOSITS; d++)
        if (d->ticket) close_fd(&d->memory.fd);
}
