#include "daemon/handlers/name_requests.h"

enum { NAMES_PER_PAGE = 1000 };

dcd_code handle_lookup(request *r, dcd_error *error) {
    wire_bytes text = {"", 0};
    const name *n;
    TRY(wire_get_text(r->fields, "name", WIRE_REQUIRED, &text, error));
    TRY(name_get(r->services->names, text, &n, error));
    wire_put_tensor(&r->reply, "tensor", &n->tensor);
    return DCD_OK;
}

static void put_name(wire_writer *reply, const name *n) {
    const dcd_layout layout = n->buffer ? n->tensor.layout : DCD_LAYOUT(DCD_U8, 0);
    const char *cause = name_refusal(n);
    wire_open_map(reply, NULL);
    wire_put_text(reply, "name", n->text);
    wire_put_layout(reply, &layout);
    wire_put_int(reply, "bytes", layout_bytes(&layout));
    wire_put_uint(reply, "uid", n->publisher);
    if (cause) wire_put_text(reply, "refused", cause);
    wire_close(reply);
}

dcd_code handle_list(request *r, dcd_error *error) {
    wire_bytes prefix = {"", 0}, after = {"", 0};
    TRY(wire_get_text(r->fields, "prefix", WIRE_OPTIONAL, &prefix, error));
    TRY(wire_get_text(r->fields, "after", WIRE_OPTIONAL, &after, error));
    const name *n = names_first(r->services->names, prefix, after);
    wire_open_list(&r->reply, "names");
    for (int i = 0; n && i < NAMES_PER_PAGE; i++, n = names_next(n, prefix)) put_name(&r->reply, n);
    wire_close(&r->reply);
    wire_put_bool(&r->reply, "more", n != NULL);
    return DCD_OK;
}
