#include "proto/ops/layers.h"

#include <string.h>

int op_layer_lead(op_id op) {
    for (int i = 0; i < op_table[op].tensor_count; i++) {
        const dcd_tensor_info *tensor = &op_table[op].tensors[i];
        const char *name = tensor->name;
        if (tensor->traits & DCD_TRAIT_WEIGHT && name[0] == 'w' && (!name[1] || name[1] == '_'))
            return i;
    }
    return -1;
}

part_kind layer_part_kind(const char *argument) {
    part_kind kind = NO_PART;
    for (int op = 0; op < OP_COUNT; op++) {
        const int lead = op_layer_lead((op_id)op);
        for (int i = 0; lead >= 0 && i < op_table[op].tensor_count; i++) {
            const dcd_tensor_info *tensor = &op_table[op].tensors[i];
            if (tensor->role != DCD_INPUT || strcmp(tensor->name, argument) != 0) continue;
            if (i == lead) return PART_LEAD;
            kind = PART_OTHER;
        }
    }
    return kind;
}
