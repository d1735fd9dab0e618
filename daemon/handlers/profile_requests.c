/* profile_model: where the time of one of a model's passes went. */
#include "daemon/handlers/sequences.h"
#include "daemon/host.h"

/* What tells calls of one op apart: their largest weight, or else their first tensor. */
static layout_text shape_of(const op_call *call) {
    const op_info *info = &op_table[call->op];
    const dcd_layout *chosen = &call->tensors[0].layout;
    int64_t largest = 0;
    for (int i = 0; i < info->tensor_count; i++) {
        const dcd_layout *layout = &call->tensors[i].layout;
        if (!layout->dtype || !(info->tensors[i].traits & DCD_TRAIT_WEIGHT) ||
            layout_bytes(layout) <= largest)
            continue;
        largest = layout_bytes(layout);
        chosen = layout;
    }
    return layout_to_text(chosen);
}

static void put_profile(wire_writer *reply, const model *m) {
    const program *p = m->step.program;
    wire_open_map(reply, "profile");
    wire_put_sizes(reply, m->profile.sizes);
    wire_open_list(reply, "calls");
    for (int i = 0; i < p->count; i++) {
        const op_call call = program_call_at(p, i, m->profile.sizes, NULL);
        const call_profile *found = &m->profile.calls[i];
        wire_open_map(reply, NULL);
        wire_put_text(reply, "op", op_table[call.op].name);
        wire_put_text(reply, "shape", shape_of(&call).text);
        wire_put_uint(reply, "ns", found->ns);
        wire_put_uint(reply, "bytes", (uint64_t)found->cost.bytes);
        wire_put_uint(reply, "flops", (uint64_t)found->cost.flops);
        if (found->cost.experts) wire_put_int(reply, "experts", found->cost.experts);
        wire_close(reply);
    }
    wire_close(reply);
    wire_close(reply);
}

/* It slows the model for everyone and tells of everyone's batch, so not every client may ask. */
dcd_code handle_profile_model(request *r, dcd_error *error) {
    const uid_t uid = r->client->who.uid;
    wire_bytes wanted = {"", 0};
    bool again = false;
    model *m;
    TRY(wire_get_text(r->fields, "name", WIRE_REQUIRED, &wanted, error));
    TRY(wire_get_bool(r->fields, "again", WIRE_OPTIONAL, &again, error));
    TRY(model_find(r->services->models, wanted, &m, error));
    if (m->publisher != uid && !is_administrator(uid))
        return fail(error, DCD_DENIED, "model '%s' was added by another user", m->plan.spec.name);
    if (again) return model_ask_profile(m, error);
    if (m->profile.state == PROFILE_MADE) put_profile(&r->reply, m);
    return DCD_OK;
}
