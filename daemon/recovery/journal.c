#include "daemon/recovery/journal.h"

#include "daemon/log.h"
#include "kernels/memfd.h"

#include <inttypes.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static void send_or_exit(journal *j, const frame *message, bool at_once) {
    j->later.socket = j->link;
    if (j->closed || (batch_add(&j->later, message) && (!at_once || batch_flush(&j->later))))
        return;
    log_line("the keeper is gone");
    _exit(EXIT_FAILURE);
}

void journal_send(journal *j, frame_kind kind, uint64_t key) {
    const frame message = bare_frame(kind, key);
    send_or_exit(j, &message, true);
}

void journal_delete_later(journal *j, uint64_t key) {
    const frame message = bare_frame(FRAME_DELETE, key);
    send_or_exit(j, &message, false);
}

void record_begin(wire_writer *record, const char *kind) {
    wire_begin(record);
    wire_put_text(record, "kind", kind);
}

static void put(journal *j, uint64_t key, wire_writer *record, int fd, int second_fd,
                bool at_once) {
    if (wire_finish(record, NULL) != DCD_OK) {
        log_line("no host memory for a record");
        _exit(EXIT_FAILURE);
    }
    const frame message = {
        FRAME_PUT, key, record->buffer.data, (uint32_t)record->buffer.size, {fd, second_fd}};
    send_or_exit(j, &message, at_once);
    wire_discard(record);
}

void journal_put(journal *j, uint64_t key, wire_writer *record, int fd, int second_fd) {
    put(j, key, record, fd, second_fd, true);
}

void journal_put_later(journal *j, uint64_t key, wire_writer *record) {
    put(j, key, record, -1, -1, false);
}

static dcd_code map_ledger(journal *j, int fd, dcd_error *error) {
    char *memory;
    TRY(sealed_memfd_map(fd, sizeof(ledger), &memory, error));
    j->ledger = (ledger *)memory;
    j->ledger->epoch++;
    return DCD_OK;
}

dcd_code ledger_create(journal *j, dcd_error *error) {
    int fd;
    TRY(sealed_memfd_create("decoded-ledger", sizeof(ledger), &fd, error));
    const dcd_code code = map_ledger(j, fd, error);
    if (code == DCD_OK) {
        wire_writer record;
        j->ledger->next_id = LEDGER_KEY + 1;
        j->created_s = (uint64_t)time(NULL);
        record_begin(&record, "ledger");
        wire_put_uint(&record, "created", j->created_s);
        wire_put_uint(&record, "version", RECORD_VERSION);
        journal_put(j, LEDGER_KEY, &record, fd, -1);
    }
    close(fd);
    return code;
}

dcd_code ledger_restore(journal *j, const wire_value *record, int fd, dcd_error *error) {
    uint64_t version = 0;
    TRY(wire_get_uint(record, "version", WIRE_REQUIRED, &version, error));
    if (version > RECORD_VERSION)
        return fail(error, DCD_UNSUPPORTED,
                    "the keeper's records have version %" PRIu64
                    ", and this program reads up to %d",
                    version, RECORD_VERSION);
    TRY(wire_get_uint(record, "created", WIRE_OPTIONAL, &j->created_s, error));
    return map_ledger(j, fd, error);
}
