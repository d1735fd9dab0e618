/* Taking over from the last engine. The keeper sends its records oldest first, so each one's
 * client, slab and buffers have been restored before it. */
#include "daemon/admin/metrics.h"
#include "daemon/handlers/bells.h"
#include "daemon/handlers/steps.h"
#include "daemon/log.h"
#include "daemon/memory/names.h"

#include <inttypes.h>
#include <stdlib.h>

/* DCD_BAD_HANDLE means that what the record depends on is gone, and so the record goes too. */
static dcd_code restore_record(engine *e, frame *stored, const wire_value *record,
                               dcd_error *error) {
    enum { LEDGER, CLIENT, SLAB, BUFFER, NAME, STEP, METRICS, CREDENTIALS, DOORBELL };
    static const char *const kinds[] = {"ledger", "client",  "slab",        "buffer",   "name",
                                        "step",   "metrics", "credentials", "doorbell", NULL};
    int kind = LEDGER;
    TRY(wire_get_choice(record, "kind", WIRE_REQUIRED, kinds, &kind, error));
    if ((kind == LEDGER) != (e->journal.ledger == NULL))
        return fail(error, DCD_IO, "the ledger is not the first record");
    switch (kind) {
    case LEDGER:
        return ledger_restore(&e->journal, record, stored->fds[0], error);
    case CLIENT:
        return client_restore(e, stored->key, record, &stored->fds[0], error);
    case SLAB:
        return slab_restore(e, stored->key, record, &stored->fds[0], error);
    case BUFFER:
        return buffer_restore(e, stored->key, record, error);
    case NAME:
        return name_restore(e, stored->key, record, error);
    case STEP:
        return step_restore(e, stored->key, record, error);
    case METRICS:
        return metrics_restore(e, &stored->fds[0], error);
    case CREDENTIALS:
        return credentials_restore(&e->credentials, stored->key, record, error);
    default:
        return bell_restore(e, stored->key, record, stored->fds, error);
    }
}

static dcd_code restore_frame(engine *e, frame *stored, dcd_error *error) {
    wire_message record;
    dcd_code code = wire_parse(stored->data, stored->size, &record, error);
    if (code == DCD_OK) code = restore_record(e, stored, &record.root, error);
    wire_release(&record);
    if (code == DCD_BAD_HANDLE)
        journal_send(&e->journal, FRAME_DELETE, stored->key);
    else if (code != DCD_OK)
        error_prefix(error, "cannot restore record %" PRIu64, stored->key);
    return code == DCD_BAD_HANDLE ? DCD_OK : code;
}

dcd_code engine_read_records(engine *e, record_list *records, dcd_error *error) {
    for (;;) {
        frame stored;
        if (!frame_receive(e->journal.link, &stored))
            return fail(error, DCD_IO, "the keeper is gone");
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

dcd_code engine_restore(engine *e, record_list *records, dcd_error *error) {
    if (records->count == 0) return ledger_create(&e->journal, error);
    for (size_t i = 0; i < records->count; i++) {
        TRY(restore_frame(e, &records->frames[i], error));
        frame_release(&records->frames[i]);
    }
    free(records->frames);
    *records = (record_list){0};
    buffers_end_restore(e);
    bells_end_restore(e);
    log_line("took over %u clients, %u buffers and %u names", HASH_COUNT(e->clients),
             HASH_COUNT(e->buffers), HASH_COUNT(e->names));
    return DCD_OK;
}
