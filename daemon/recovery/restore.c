#include "daemon/recovery/restore.h"

#include <inttypes.h>
#include <stdlib.h>

static dcd_code restore_record(journal *j, const record_kind *kinds, frame *stored,
                               const wire_value *record, dcd_error *error) {
    wire_bytes name = {"", 0};
    TRY(wire_get_text(record, "kind", WIRE_REQUIRED, &name, error));
    if (wire_equals(name, "ledger") != (j->ledger == NULL))
        return fail(error, DCD_IO, "the ledger is not the first record");
    if (!j->ledger) return ledger_restore(j, record, stored->fds[0], error);
    for (const record_kind *kind = kinds; kind->name; kind++)
        if (wire_equals(name, kind->name)) return kind->read(kind->context, stored, record, error);
    return fail(error, DCD_UNSUPPORTED, "its kind, '%.*s', is unknown", WIRE_QUOTE(name));
}

static dcd_code restore_frame(journal *j, const record_kind *kinds, frame *stored,
                              dcd_error *error) {
    wire_message record;
    dcd_code code = wire_parse(stored->data, stored->size, &record, error);
    if (code == DCD_OK) code = restore_record(j, kinds, stored, &record.root, error);
    wire_release(&record);
    if (code == DCD_BAD_HANDLE)
        journal_send(j, FRAME_DELETE, stored->key);
    else if (code != DCD_OK)
        error_prefix(error, "cannot restore record %" PRIu64, stored->key);
    return code == DCD_BAD_HANDLE ? DCD_OK : code;
}

dcd_code records_receive(const journal *j, record_list *records, dcd_error *error) {
    for (;;) {
        frame stored;
        if (!frame_receive(j->link, &stored)) return fail(error, DCD_IO, "the keeper is gone");
        if (stored.kind == FRAME_COMMIT) return DCD_OK;
        if (records->count == records->room) {
            records->room = records->room ? 2 * records->room : 1024;
            frame *grown = reallocarray(records->frames, records->room, sizeof stored);
            if (!grown) {
                frame_release(&stored);
                return fail(error, DCD_OUT_OF_MEMORY, "no host memory for the keeper's records");
            }
            records->frames = grown;
        }
        records->frames[records->count++] = stored;
    }
}

dcd_code records_restore(journal *j, record_list *records, const record_kind *kinds,
                         dcd_error *error) {
    if (records->count == 0) return ledger_create(j, error);
    for (size_t i = 0; i < records->count; i++) {
        TRY(restore_frame(j, kinds, &records->frames[i], error));
        frame_release(&records->frames[i]);
    }
    free(records->frames);
    *records = (record_list){0};
    return DCD_OK;
}
