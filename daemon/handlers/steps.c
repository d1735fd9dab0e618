#include "daemon/handlers/steps.h"

#include "daemon/handlers/resolve.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* Of all a client's steps together, which bounds their host memory and their graphs. */
enum { MAX_PREPARED_CALLS = 1 << 17 };

typedef struct prepared {
    step step;
    program *program;
    uint64_t id;
    resolution resolved; /* until it is recorded */
    pin_list pins;
    job restore_job;
    UT_hash_handle hh;
} prepared;

static void discard(prepared *p, account *releaser) {
    resolve_release(&p->resolved);
    pins_release(&p->pins, releaser);
    program_free(p->program);
    free(p);
}

static void discard_state(request *r) { discard(r->state, NULL); }

static dcd_code read_count(const wire_value *map, const char *key, int32_t *count,
                           dcd_error *error) {
    uint64_t given = 0;
    TRY(wire_get_uint(map, key, WIRE_OPTIONAL, &given, error));
    if (given > MAX_TOKENS)
        return fail(error, DCD_LIMIT, "%s: got %" PRIu64 ", and a step may have %d", key, given,
                    MAX_TOKENS);
    *count = (int32_t)given;
    return DCD_OK;
}

static dcd_code read_sizes(const wire_value *map, dcd_sizes *sizes, dcd_error *error) {
    TRY(read_count(map, "tokens", &sizes->tokens, error));
    return read_count(map, "sequences", &sizes->sequences, error);
}

/* A record leaves out the options that are at their default, and sm_scale once had one. */
static void complete_stored_call(op_call *call) {
    if (call->op == OP_MLA_DECODE && isnan(call->options[MLA_SM_SCALE]))
        call->options[MLA_SM_SCALE] = 1.0 / 24;
}

/* An extent that should be open and is not fits the others at the largest sizes alone. */
static dcd_code check_least(const program *p, int *failed_call, dcd_error *error) {
    const dcd_sizes least = {p->most.tokens > 0, p->most.sequences > 0};
    for (int i = 0; i < p->count && (least.tokens || least.sequences); i++) {
        op_checked checked;
        const dcd_code code = program_bind(p, i, least, NULL, &checked, error);
        if (code == DCD_OK) continue;
        error_prefix(error, "with 1 for each open count");
        *failed_call = i;
        return code;
    }
    return DCD_OK;
}

static dcd_code read_step(prepared *p, const wire_value *map, dcd_error *error) {
    msgpack_object_array calls = {0};
    p->resolved.pins = &p->pins;
    p->resolved.failed_call = -1;
    p->resolved.is_step = true;
    TRY(read_sizes(map, &p->resolved.most, error));
    TRY(wire_get_list(map, "calls", WIRE_REQUIRED, &calls, error));
    TRY(resolve_read(&p->resolved, calls, CALL_FIELDS, error));
    for (int call = 0; call < p->resolved.count; call++) {
        const wire_call *wire = &p->resolved.calls[call].wire;
        if (p->id) complete_stored_call(&p->resolved.calls[call].call);
        for (int i = 0; i < OP_MAX_TENSORS; i++) {
            if (wire->tensors[i].place != WIRE_INLINE) continue;
            p->resolved.failed_call = call;
            return fail(error, DCD_BAD_ARGUMENT,
                        "%s: needs a buffer, because a prepared step has no inline tensors; `run` "
                        "can write and read buffers",
                        op_table[wire->op].tensors[i].name);
        }
    }
    TRY(resolve_program(&p->resolved, &p->program, error));
    TRY(check_least(p->program, &p->resolved.failed_call, error));
    p->step.program = p->program;
    p->step.on_published_weights = resolve_is_shared_gemv(&p->resolved);
    const dcd_sizes given = p->resolved.most, used = p->program->most;
    if (given.tokens == used.tokens && given.sequences == used.sequences) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT,
                "%s: is given, but no tensor has an extent that follows it",
                given.tokens != used.tokens ? "tokens" : "sequences");
}

static void keep(client *c, prepared *p) {
    resolve_release(&p->resolved);
    HASH_ADD(hh, c->holdings->steps, step.number, sizeof p->step.number, p);
    c->holdings->prepared_calls += (uint64_t)p->program->count;
}

static void drop(const services *s, client *c, prepared *p) {
    journal_send(s->journal, FRAME_DELETE, p->id);
    HASH_DEL(c->holdings->steps,
             p); /* NOLINT(clang-analyzer-unix.Malloc): it loses track in uthash */
    c->holdings->prepared_calls -= (uint64_t)p->program->count;
    discard(p, &c->account);
}

/* By handle and not by name, so that a later engine binds the same memory. */
static void record_step(const services *s, const client *c, const prepared *p) {
    wire_writer record;
    record_begin(&record, "step");
    wire_put_uint(&record, "client", c->id);
    wire_put_uint(&record, "number", p->step.number);
    wire_put_sizes(&record, p->program->most);
    wire_open_list(&record, "calls");
    for (int call = 0; call < p->resolved.count; call++) {
        wire_open_map(&record, NULL);
        wire_put_call(&record, &p->resolved.calls[call].wire);
        wire_close(&record);
    }
    journal_put(s->journal, p->id, &record, -1, -1);
}

static dcd_code on_built(request *r, dcd_error *error) {
    prepared *p = r->state;
    const dcd_code code = request_outcome(r, error);
    if (code != DCD_OK) blame_call(r->job.failed_call, &r->reply, error);
    TRY(code);
    record_step(r->services, r->client, p);
    keep(r->client, p);
    r->state = NULL;
    wire_put_uint(&r->reply, "step", p->step.number);
    return DCD_OK;
}

dcd_code handle_prepare(request *r, dcd_error *error) {
    client *c = r->client;
    const services *s = r->services;
    uint64_t *next_number = &s->journal->ledger->clients[c->slot].next_step;
    if (steps_count(c) >= s->settings->max_steps)
        return fail(error, DCD_LIMIT, "the client has %" PRIu64 " steps, which is --max-steps",
                    steps_count(c));
    if (*next_number > UINT32_MAX)
        return fail(error, DCD_LIMIT, "the client has used up its 2^32 step numbers");
    prepared *p = r->state = calloc(1, sizeof *p);
    if (!p) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a step");
    r->free_state = discard_state;
    p->resolved = (resolution){.services = s, .account = &c->account};
    const dcd_code code = read_step(p, r->fields, error);
    if (code != DCD_OK) blame_call(p->resolved.failed_call, &r->reply, error);
    TRY(code);
    if (c->holdings->prepared_calls + (uint64_t)p->resolved.count > MAX_PREPARED_CALLS)
        return fail(error, DCD_LIMIT, "a client's steps may have %d calls in all",
                    MAX_PREPARED_CALLS);

    p->id = journal_new_id(s->journal);
    p->step.number = (uint32_t)(*next_number)++;
    r->job.step = &p->step;
    request_submit(r, JOB_ADD_STEP, on_built);
    return DCD_OK;
}

static dcd_code request_step(const request *r, step **found, dcd_error *error) {
    uint64_t given = 0;
    TRY(wire_get_uint(r->fields, "step", WIRE_REQUIRED, &given, error));
    const uint32_t number = given > UINT32_MAX ? 0 : (uint32_t)given;
    prepared *p;
    HASH_FIND(hh, r->client->holdings->steps, &number, sizeof number, p);
    if (!p) return fail(error, DCD_BAD_HANDLE, "this client has no step %" PRIu64, given);
    *found = &p->step;
    return DCD_OK;
}

dcd_code request_run(request *r, dcd_error *error) {
    TRY(request_step(r, &r->job.step, error));
    TRY(read_sizes(r->fields, &r->job.sizes, error));
    return program_require_sizes(r->job.step->program, r->job.sizes, error);
}

static dcd_code on_removed(request *r, dcd_error *error) {
    (void)error;
    drop(r->services, r->client, (prepared *)r->job.step);
    return DCD_OK;
}

dcd_code handle_release(request *r, dcd_error *error) {
    TRY(request_step(r, &r->job.step, error));
    request_submit(r, JOB_REMOVE_STEP, on_removed);
    return DCD_OK;
}

uint64_t steps_count(const client *c) { return HASH_COUNT(c->holdings->steps); }

void steps_forget_client(const services *s, client *c) {
    prepared *p, *next;
    HASH_ITER (hh, c->holdings->steps, p, next) drop(s, c, p);
}

dcd_code step_restore(void *context, frame *stored, const wire_value *record, dcd_error *error) {
    const services *s = context;
    client *c;
    uint64_t number = 0;
    TRY(client_of_record(s->clients, record, &c, error));
    TRY(wire_get_uint(record, "number", WIRE_REQUIRED, &number, error));
    prepared *p = calloc(1, sizeof *p);
    if (!p) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a step");
    p->id = stored->key;
    p->step.number = (uint32_t)number;
    p->resolved.services = s;
    if (read_step(p, record, error) != DCD_OK) {
        discard(p, NULL);
        return DCD_BAD_HANDLE; /* its client is told when it runs the step */
    }
    keep(c, p);
    p->restore_job = (job){.kind = JOB_RESTORE_STEP, .lane = c->lane, .step = &p->step};
    scheduler_submit(s->scheduler, &p->restore_job);
    return DCD_OK;
}
