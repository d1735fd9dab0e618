/* A kernel's fault word, in words. */
#include "proto/ops/check.h"

#include <string.h>

#define OFFSETS "offsets may not be negative, fall, or pass "

/* What the values must be. A name means the same in every op. The word has no room for extents. */
static const char *rule_of(const char *tensor) {
    static const char *const rules[][2] = {
        {"qo_indptr", OFFSETS "the number of queries in q; with kv_indptr, a call near the cap on "
                              "work takes 8 queries a request"},
        {"kv_indptr", OFFSETS "the end of kv_indices, or without it of kv"},
        {"cu_seqlens",
         OFFSETS "the number of tokens, or give a request more drafts than it can hold"},
        {"kv_lens", "a length needs 0 to as many tokens as the request's pages hold"},
        {"block_table", "a page within the request's length must be one of the cache's"},
        {"kv_indices", "a page within the request's length must be one of the cache's"},
        {"topk_indices", "it must be a row of the cache, or negative for none"},
        {"slots", "it must be a row of the cache or the tables, or negative to skip"},
        {"state_indices", "it must be a slot of the state, whose log, if any, is intact"},
        {"num_accepted_tokens", "it needs 1 to the number of the request's drafts"},
        {"expert_ids", "it must be below the number of experts, or negative for none"},
        {"ids", "it must be a row of the table, or negative for zeros"},
        {"given", "it must be below the size of the vocabulary, or negative to draw"},
        {"src_rows", "it must be a row of src, or negative for zeros"},
        {"dst_rows", "it must be a row of dst, or negative to skip"},
    };
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (strcmp(tensor, rules[i][0]) == 0) return rules[i][1];
    return "see the op's page of the manual";
}

dcd_code op_fault_error(const op_checked *checked, uint64_t fault, dcd_error *error) {
    if (fault == 0) return DCD_OK;
    const op_info *info = &op_table[checked->op];
    const int tensor = (int)(fault >> FAULT_TENSOR_SHIFT) - 1;
    const int32_t position = (int32_t)(fault >> 32 & FAULT_LAST_POSITION);
    const int32_t value = (int32_t)(uint32_t)fault;
    if (tensor < 0 || tensor >= info->tensor_count)
        return fail(error, DCD_BAD_INDEX, "an index of %s is out of range", info->name);
    if (checked->op == OP_SAMPLE) TRY(sample_fault_error(tensor, position, value, error));
    const char *name = info->tensors[tensor].name, *rule = rule_of(name);
    const int32_t row = checked->row_entries[tensor];
    if (position == FAULT_LAST_POSITION)
        return fail(error, DCD_BAD_INDEX, "%s: %d, in entry %d or a later one, is out of range: %s",
                    name, value, position, rule);
    if (row > 0)
        return fail(error, DCD_BAD_INDEX, "%s[%d, %d] = %d is out of range: %s", name,
                    position / row, position % row, value, rule);
    return fail(error, DCD_BAD_INDEX, "%s[%d] = %d is out of range: %s", name, position, value,
                rule);
}
