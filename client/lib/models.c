/* Listing, profiling and removing models. */
#include "client/lib/json.h"
#include "client/lib/request.h"
#include "proto/wire/wire_model.h"

#include <decoded/models.h>

static dcd_code visit_models(const wire_value *reply, dcd_model_visitor *visit, void *context,
                             dcd_error *error) {
    msgpack_object_array list = {0};
    TRY(wire_get_list(reply, "models", WIRE_REQUIRED, &list, error));
    for (uint32_t i = 0; i < list.size; i++) {
        dcd_model_spec spec;
        dcd_model_entry entry = {.spec = &spec};
        uint64_t uid = UINT64_MAX;
        bool recurrent = false;
        TRY(wire_read_spec(&list.ptr[i], &spec, error));
        TRY(wire_get_uint(&list.ptr[i], "pool_bytes", WIRE_REQUIRED, &entry.pool_bytes, error));
        TRY(wire_get_uint(&list.ptr[i], "uid", WIRE_OPTIONAL, &uid, error));
        TRY(wire_get_bool(&list.ptr[i], "recurrent", WIRE_OPTIONAL, &recurrent, error));
        entry.recurrent = recurrent;
        entry.weight_bytes = spec.weight_bytes;
        entry.uid = uid > INT64_MAX ? -1 : (int64_t)uid;
        if (visit(&entry, context)) break;
    }
    return DCD_OK;
}

dcd_code dcd_model_list(dcd_client *client, const char *name, dcd_model_visitor *visit,
                        void *context, dcd_error *error) {
    REQUIRE(visit);
    dcd_code code = DCD_OUTCOME_UNKNOWN;
    while (code == DCD_OUTCOME_UNKNOWN) {
        dcd_request *request;
        TRY(request_begin(client, "models", &request, error));
        if (name) wire_put_text(&request->message, "name", name);
        code = request_ask(request, error);
        if (code == DCD_OK) code = visit_models(&request->reply.root, visit, context, error);
        dcd_request_free(request);
    }
    return code;
}

dcd_code dcd_model_profile(dcd_client *client, const char *name, int again, char **json,
                           dcd_error *error) {
    REQUIRE(name);
    REQUIRE(json);
    *json = NULL;
    dcd_request *request;
    TRY(request_begin(client, "profile_model", &request, error));
    wire_put_text(&request->message, "name", name);
    wire_put_bool(&request->message, "again", again != 0);
    dcd_code code = request_ask(request, error);
    const wire_value *found = code == DCD_OK ? wire_find(&request->reply.root, "profile") : NULL;
    if (found) code = reply_to_json_text(found, json, error);
    dcd_request_free(request);
    return code;
}

dcd_code dcd_model_remove(dcd_client *client, const char *name, dcd_error *error) {
    REQUIRE(name);
    dcd_request *request;
    TRY(request_begin(client, "remove_model", &request, error));
    wire_put_text(&request->message, "name", name);
    return request_complete(request, error);
}
