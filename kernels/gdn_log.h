/* The two counts of a GDN log, as the one word that they fill, for host and device code. */
#ifndef DECODED_KERNELS_GDN_LOG_H
#define DECODED_KERNELS_GDN_LOG_H

#include "proto/formats.h"
#include "proto/ops/gdn.h"

/* How many entries count: the kept ones and the accepted drafts. Or -1, and a fault word. */
FORMAT_FUNCTION int log_entries(uint32_t counts, int32_t request, int32_t slot, int32_t accepted,
                                uint64_t *fault) {
    const float kept = bf16_to_float((uint16_t)counts);
    const float drafts = bf16_to_float((uint16_t)(counts >> 16));
    if (!(kept >= 0 && drafts >= 0 && kept + drafts <= (float)LOG_TOKENS)) {
        *fault = FAULT_WORD(GDN_LOG, slot, counts);
        return -1;
    }
    if (drafts == 0) return (int)kept;
    if ((float)accepted <= drafts) return (int)kept + accepted;
    *fault = FAULT_WORD(GDN_NUM_ACCEPTED, request, accepted);
    return -1;
}

/* Once `added` tokens follow the first `entries`. */
FORMAT_FUNCTION uint32_t log_counts(int entries, int added, bool drafts) {
    return float_to_bits((float)(drafts ? entries : entries + added)) >> 16 |
           float_to_bits((float)(drafts ? added : 0));
}

#endif
