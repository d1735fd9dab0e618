#include "kernels/library/faults.h"
#include "proto/layout.h"

#include <stdatomic.h>
#include <string.h>

/* The first words are the ops' own, which give positions as flat numbers. They serve calls with no
 * 2-D index tensor, and all calls once the table is full. */
dcd_code faults_open(fault_table *table, const backend *api, const device_info *device,
                     dcd_error *error) {
    const uint64_t bytes = FAULT_WORDS * sizeof(uint64_t), unit = device->slab_unit;
    TRY(api->slab_create(MEMORY_HOST, round_up(bytes, unit), &table->words, error));
    memset(table->words.host, 0, bytes);
    for (table->count = 0; table->count < OP_COUNT; table->count++)
        table->kinds[table->count] = (fault_kind){.op = (op_id)table->count};
    return DCD_OK;
}

static int find_word(fault_table *table, const op_checked *call) {
    fault_kind kind = {.op = call->op};
    memcpy(kind.row_entries, call->row_entries, sizeof kind.row_entries);
    for (int i = 0; i < table->count; i++)
        if (memcmp(&table->kinds[i], &kind, sizeof kind) == 0) return i;
    if (table->count == FAULT_WORDS) return (int)call->op;
    table->kinds[table->count] = kind;
    return table->count++;
}

uint64_t *faults_word(fault_table *table, const op_checked *call) {
    return (uint64_t *)table->words.device + find_word(table, call);
}

dcd_code faults_collect(fault_table *table, dcd_error *error) {
    _Atomic uint64_t *words = (_Atomic uint64_t *)table->words.host;
    dcd_code code = DCD_OK;
    for (int i = 0; i < table->count; i++) {
        if (words[i] == 0) continue;
        op_checked call = {.op = table->kinds[i].op};
        memcpy(call.row_entries, table->kinds[i].row_entries, sizeof call.row_entries);
        code = op_fault_error(&call, atomic_exchange(&words[i], 0), error);
        if (code != DCD_OK) error_prefix(error, "%s", op_table[call.op].name);
    }
    return code;
}
