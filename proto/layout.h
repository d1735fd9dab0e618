/* Arithmetic on tensor layouts: validity, size, overlap and how they read in a message. */
#ifndef DECODED_PROTO_LAYOUT_H
#define DECODED_PROTO_LAYOUT_H

#include "proto/error.h"

typedef struct layout_text {
    char text[160];
} layout_text;

static inline uint64_t round_up(uint64_t value, uint64_t unit) {
    return (value + unit - 1) / unit * unit;
}

dcd_dtype dtype_from_text(const char *name, size_t length);

/* For a layout that may have open extents: 1 for each count that one of them follows. */
dcd_sizes layout_follows(const dcd_layout *layout);
bool layout_is_open(const dcd_layout *layout);
/* With numbers for its open extents. Any other negative extent stays, for layout_check. */
dcd_layout layout_at(const dcd_layout *layout, dcd_sizes sizes);
/* layout_check, with 1 for each open count. */
dcd_code layout_check_open(const dcd_layout *layout, dcd_error *error);

/* bad_argument unless the layout keeps the rules for all tensors. The rest need a valid layout. */
dcd_code layout_check(const dcd_layout *layout, dcd_error *error);
int64_t layout_count(const dcd_layout *layout);
int64_t layout_bytes(const dcd_layout *layout); /* of the elements alone */
/* 0 for an axis with fewer than two entries, whose stride means nothing. */
int64_t layout_byte_stride(const dcd_layout *layout, int axis);
bool layout_is_dense(const dcd_layout *layout);

/* Both may say true of an interleaving that no slice of a dense tensor has. */
bool layout_overlaps_itself(const dcd_layout *layout);
bool layouts_overlap(uintptr_t a_address, const dcd_layout *a, uintptr_t b_address,
                     const dcd_layout *b);

/* "[4, 16, 576]", with * for a negative value. */
layout_text dims_to_text(int ndim, const int64_t *dims);
/* "bf16 [4, 16, 576]" */
layout_text layout_to_text(const dcd_layout *layout);

typedef struct size_text {
    char text[16];
} size_text;

/* "1.5 GiB" */
size_text size_to_text(uint64_t bytes);

#endif
