#include "daemon/handlers/sequences.h"
#include "daemon/host.h"
#include "daemon/log.h"

dcd_code handle_check_model(request *r, dcd_error *error) {
    dcd_model_spec spec;
    TRY(wire_read_spec(r->fields, &spec, error));
    return models_check(r->services->models, &spec, &r->client->account, error);
}

static void put_model(wire_writer *reply, const model *m) {
    const dcd_model_spec spec = model_spec(m);
    wire_open_map(reply, NULL);
    wire_put_spec(reply, &spec);
    wire_put_uint(reply, "pool_bytes", m->arena.bytes);
    wire_put_bool(reply, "recurrent", m->arena.shape.slots > 0);
    if (m->publisher != REMOTE_UID) wire_put_uint(reply, "uid", m->publisher);
    wire_close(reply);
}

static void on_model_done(void *context, model *m, const dcd_error *outcome) {
    request *r = context;
    if (m)
        log_line(
            "added model '%s': %s of weights, and %s for a pool of %d pages; its context is %d",
            m->plan.spec.name, size_to_text(m->plan.weight_bytes).text,
            size_to_text(m->arena.bytes).text, m->arena.shape.pages, m->arena.shape.context);
    r->job.error = *outcome;
    r->then = request_outcome;
    request_resume(r);
}

dcd_code handle_add_model(request *r, dcd_error *error) {
    client *c = r->client;
    TRY(model_add(r->services->models, r->fields, &c->account, c->who.uid, on_model_done, r,
                  error));
    r->deferred = true;
    return DCD_OK;
}

dcd_code handle_models(request *r, dcd_error *error) {
    const model_table *t = r->services->models;
    wire_bytes wanted = {0};
    model *named = NULL;
    TRY(wire_get_text(r->fields, "name", WIRE_OPTIONAL, &wanted, error));
    if (wire_find(r->fields, "name")) TRY(model_find(t, wanted, &named, error));
    wire_open_list(&r->reply, "models");
    for (const model *m = models_next(t, NULL); m; m = models_next(t, m))
        if (!named || m == named) put_model(&r->reply, m);
    wire_close(&r->reply);
    return DCD_OK;
}

dcd_code handle_remove_model(request *r, dcd_error *error) {
    const uid_t uid = r->client->who.uid;
    wire_bytes wanted = {"", 0};
    model *m;
    TRY(wire_get_text(r->fields, "name", WIRE_REQUIRED, &wanted, error));
    TRY(model_find(r->services->models, wanted, &m, error));
    if (m->publisher != uid && !is_administrator(uid))
        return fail(error, DCD_DENIED, "model '%s' was added by another user", m->plan.spec.name);
    log_line("removing model '%s'", m->plan.spec.name);
    sequences_forget_model(r->services, m);
    model_remove(m, &r->client->account, on_model_done, r);
    r->deferred = true;
    return DCD_OK;
}

void models_remove_all(const services *s) {
    for (model *m = models_next(s->models, NULL); m; m = models_next(s->models, NULL)) {
        sequences_forget_model(s, m);
        model_remove(m, NULL, NULL, NULL);
    }
}
