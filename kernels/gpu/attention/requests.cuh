// Reading and checking the index tensors: a request's queries and length, and its cache rows.
//
// The client can change any of them at any time. So each value is read once, checked, and used as
// it was checked; threads that must agree get it from one reader (see schedule.cuh).
#ifndef DECODED_KERNELS_GPU_ATTENTION_REQUESTS_CUH
#define DECODED_KERNELS_GPU_ATTENTION_REQUESTS_CUH

#include "kernels/gpu/attention/params.h"

namespace attention {

DEVICE const int *entries_of(const operand &tensor) {
    return reinterpret_cast<const int *>(tensor.data);
}

DEVICE float scalar_or_one(const operand &scalar, bool present) {
    return present ? load_once<float>(scalar.data) : 1;
}

struct alignas(16) Request {
    int first_query, queries;
    int first_entry; // CSR: kv_indptr[request]
    int length;      // in cache rows; 0 if there is nothing to compute
};

struct CheckedRequest : Request {
    uint64_t fault;   // 0, or why the request offends
    bool bad_queries; // qo_indptr is bad, so the whole call offends
    bool falls;       // kv_indptr falls here, so other requests may share entries
    int named_pages;  // by a valid CSR range
};

// A request's entries in the index tensors, unchecked.
struct Bounds {
    int first_query, end_query, first, end, length;

    DEVICE bool same_as(const Bounds &other) const {
        return ((first_query ^ other.first_query) | (end_query ^ other.end_query) |
                (first ^ other.first) | (end ^ other.end) | (length ^ other.length)) == 0;
    }
};

// Every load comes before the first check, so that they share one trip to memory.
DEVICE Bounds read_bounds(const Params &p, int request) {
    Bounds bounds = {request, request + 1, 0, p.index_entries, 0};
    if (p.shape.ragged) {
        bounds.first_query = read_once(entries_of(p.qo_indptr) + request);
        bounds.end_query = read_once(entries_of(p.qo_indptr) + request + 1);
    }
    if (p.shape.addressing == KV_CSR) {
        bounds.first = read_once(entries_of(p.kv_indptr) + request);
        bounds.end = read_once(entries_of(p.kv_indptr) + request + 1);
    }
    if (p.kv_lens.dtype != DCD_NO_DTYPE) bounds.length = read_once(entries_of(p.kv_lens) + request);
    return bounds;
}

DEVICE CheckedRequest check_request(const Params &p, int request, const Bounds &bounds) {
    const bool csr = p.shape.addressing == KV_CSR, has_length = p.kv_lens.dtype != DCD_NO_DTYPE;
    const auto [first_query, end_query, first, end, length] = bounds;
    CheckedRequest r = {};
    r.falls = end < first;
    const bool bad_first_query = first_query < 0 || first_query > p.shape.tokens;
    if (bad_first_query || end_query < first_query || end_query > p.shape.tokens ||
        end_query - first_query > p.most_queries) {
        r.bad_queries = true;
        r.fault = bad_first_query ? FAULT_WORD(p.number.qo_indptr, request, first_query)
                                  : FAULT_WORD(p.number.qo_indptr, request + 1, end_query);
        return r;
    }
    r.first_query = first_query;
    r.queries = end_query - first_query;
    if (r.queries == 0) return r;

    const bool bad_first = first < 0 || first > p.index_entries;
    if (bad_first || r.falls || end > p.index_entries) {
        r.fault = bad_first ? FAULT_WORD(p.number.kv_indptr, request, first)
                            : FAULT_WORD(p.number.kv_indptr, request + 1, end);
        return r;
    }
    r.first_entry = first;
    r.named_pages = csr ? end - first : 0;
    const int rows_an_entry = p.shape.addressing == KV_TOPK ? 1 : p.cache.page_size;
    const int64_t room = int64_t{end - first} * rows_an_entry;
    if (!has_length)
        r.length = static_cast<int>(room); // the cap on a call's work keeps it below 2^31
    else if (length < 0 || length > room)
        r.fault = FAULT_WORD(p.number.kv_lens, request, length);
    else
        r.length = length;
    return r;
}

DEVICE CheckedRequest read_request(const Params &p, int request) {
    return check_request(p, request, read_bounds(p, request));
}

// Any thread of an attention kernel may call this. The kernel then carries on without the row, and
// the merge kernel replaces all of the request's outputs.
DEVICE void mark_offender(const Params &p, uint32_t request, uint64_t fault) {
    *p.fault = fault;
    p.offends[request] = OFFENDS;
    p.offenders->any = OFFENDS;
    p.offenders->merged_blocks = 0;
}

struct CacheRow {
    int page, offset; // page < 0: there is no such row

    DEVICE bool exists() const { return page >= 0; }
    DEVICE const char *in(const operand &tensor) const {
        return tensor.data + page * tensor.stride[0] + offset * tensor.stride[1];
    }
};

// The cache rows that one request, or with top-k one query, sees. Finding a row takes two steps so
// that its entry can be fetched well before it is needed. `position` is below the length.
struct RowList {
    const int *entries; // null: CSR without kv_indices
    int first_entry;    // the row-major number of entries[0]
    int request;

    DEVICE static RowList of(const Params &p, int request, int csr_entry, int query) {
        if (p.shape.addressing == KV_CSR) {
            const bool direct = p.index.dtype == DCD_NO_DTYPE;
            return {direct ? nullptr : entries_of(p.index) + csr_entry, csr_entry, request};
        }
        const int row = p.shape.addressing == KV_TOPK ? query : request;
        return {reinterpret_cast<const int *>(p.index.data + row * p.index.stride[0]),
                row * p.index_entries, request};
    }

    DEVICE int fetch(const Params &p, int position) const {
        const int at = entry_number(p, position);
        return entries ? read_once(entries + at) : first_entry + at;
    }

    // `entry` is what `fetch` gave for this position. There is no row for a bad one.
    DEVICE static CacheRow peek(const Params &p, int position, int entry) {
        const bool topk = p.shape.addressing == KV_TOPK;
        const int row = topk ? entry : position;
        const int whole_pages = static_cast<int>(p.by_page_size.divide(row));
        const int page = topk ? whole_pages : entry;
        if (entry < 0 || page >= p.cache.pages) return {-1, 0};
        return {page, row - whole_pages * p.cache.page_size};
    }

    // Likewise, but a bad entry marks the request.
    DEVICE CacheRow locate(const Params &p, int position, int entry) const {
        const CacheRow row = peek(p, position, entry);
        if (!row.exists() && (entry >= 0 || p.shape.addressing != KV_TOPK))
            mark_offender(
                p, request,
                FAULT_WORD(p.number.index, first_entry + entry_number(p, position), entry));
        return row;
    }

  private:
    DEVICE static int entry_number(const Params &p, int position) {
        if (p.shape.addressing == KV_TOPK) return position;
        return static_cast<int>(p.by_page_size.divide(position));
    }
};

} // namespace attention

#endif
