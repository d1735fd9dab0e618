#include "daemon/session/progress.h"

#include "kernels/memfd.h"

#include <inttypes.h>
#include <unistd.h>

_Static_assert(sizeof(progress) == 128, "the layout is stored");

static dcd_code map_table(progress_table *table, int fd, dcd_error *error) {
    char *memory;
    TRY(sealed_memfd_map(fd, LEDGER_SLOTS * sizeof(progress), &memory, error));
    table->slots = (progress *)memory;
    return DCD_OK;
}

dcd_code progress_restore(void *table, frame *stored, const wire_value *record, dcd_error *error) {
    (void)record;
    return map_table(table, stored->fds[0], error);
}

dcd_code progress_open(progress_table *table, journal *j, dcd_error *error) {
    if (table->slots) return DCD_OK;
    int fd;
    TRY(sealed_memfd_create("decoded-progress", LEDGER_SLOTS * sizeof(progress), &fd, error));
    const dcd_code code = map_table(table, fd, error);
    if (code == DCD_OK) {
        for (int slot = 0; slot < LEDGER_SLOTS; slot++) {
            const uint64_t next_seq = j->ledger->clients[slot].next_seq;
            if (next_seq) progress_reset(&table->slots[slot], next_seq);
        }
        wire_writer record;
        record_begin(&record, "progress");
        journal_put(j, journal_new_id(j), &record, fd, -1);
    }
    close(fd);
    return code;
}

void progress_reset(progress *p, uint64_t next_seq) {
    *p = (progress){.launched = next_seq - 1, .answered = next_seq - 1, .oldest = next_seq};
}

uint64_t progress_take_over(progress *p, uint64_t next_seq, bool has_replies) {
    const uint64_t launched = p->launched;
    const uint64_t untouched = (launched > p->answered ? launched : p->answered) + 1;
    /* Only once, in case it was that request which ended the engine. */
    if (untouched < next_seq && untouched != p->retried) next_seq = p->retried = untouched;
    const bool torn = p->oldest < next_seq;
    if (torn && launched + 1 < next_seq) {
        p->unrun_after = launched;
        p->unrun_to = next_seq - 1;
    }
    if (torn) p->doomed = p->arrived;
    if (torn || !has_replies) p->lost = next_seq - 1;
    p->oldest = next_seq;
    p->launched = p->answered = next_seq - 1;
    return next_seq;
}

void progress_note_launch(progress *p, uint64_t seq) {
    uint64_t last = p->launched;
    while (last < seq && !atomic_compare_exchange_weak(&p->launched, &last, seq)) continue;
}

dcd_code progress_permit(const progress *p, uint64_t seq, uint64_t since, dcd_error *error) {
    if (seq > p->doomed && (since == 0 || since > p->lost)) return DCD_OK;
    return fail(error, DCD_OUT_OF_ORDER,
                "request %" PRIu64 " was not run: it was queued behind work that an engine crash "
                "cut off, whose outputs and states may be half written",
                seq);
}

dcd_code progress_explain_loss(progress *p, uint64_t seq, bool is_work, dcd_error *error) {
    if (is_work && seq > p->lost) p->lost = seq;
    if (is_work && seq > p->unrun_after && seq <= p->unrun_to)
        return fail(error, DCD_OUT_OF_ORDER,
                    "request %" PRIu64 " was not run: the engine ended before its launch", seq);
    return fail(error, DCD_OUTCOME_UNKNOWN,
                "request %" PRIu64 " was started before and its reply is gone, as after an engine "
                "crash; it may have run in whole or in part, and was not run again",
                seq);
}
