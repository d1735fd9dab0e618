#include "client/lib/failures.h"

void failure_keep(failure *kept, uint64_t seq, const dcd_error *error) {
    if (error->code == DCD_OK) return;
    const bool unknown = error->code == DCD_OUTCOME_UNKNOWN;
    const bool alike = unknown == (kept->error.code == DCD_OUTCOME_UNKNOWN);
    if (!kept->seq || (alike ? seq < kept->seq : unknown)) *kept = (failure){seq, *error};
}

static bool tears(const failures *f, uint64_t seq, dcd_code code) {
    return seq && seq >= f->told_before &&
           (code == DCD_OUTCOME_UNKNOWN || code == DCD_OUT_OF_ORDER);
}

bool failures_note_reply(failures *f, uint64_t seq, dcd_code code) {
    if (!tears(f, seq, code)) return false;
    if (!f->torn_at || seq < f->torn_at) f->torn_at = seq;
    return true;
}

void failures_note_collected(failures *f, uint64_t seq, dcd_code code, uint64_t next_seq) {
    if (!tears(f, seq, code)) return;
    f->torn_at = 0;
    f->told_before = next_seq;
}
