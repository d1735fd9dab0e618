#include "daemon/memory/placement.h"

#include <inttypes.h>
#include <stdlib.h>

enum { LARGE_RUN_BYTES = 64 << 10, COPIES_QUEUED = 4096 };

/* The tensors that are published from one buffer. */
typedef struct source {
    name **begin, **end;
    const name *farthest;
    uint64_t covered; /* bytes that those without gaps take */
    bool shows_gaps;  /* one has gaps that those do not fill */
    uint64_t base;    /* the offset that a copy starts from */
    buffer *from, *copy;
} source;

/* A layout as stretches of adjacent bytes. */
typedef struct runs {
    uint64_t bytes; /* of each */
    double count;
    int axes;
    uint64_t extents[DCD_MAX_DIMS], strides[DCD_MAX_DIMS];
} runs;

static runs runs_of(const dcd_layout *layout) {
    runs r = {.bytes = layout_count(layout) ? dcd_dtype_size(layout->dtype) : 0, .count = 1};
    for (unsigned seen = 0; r.bytes && seen + 1 < 1U << layout->ndim;) {
        int axis = -1; /* of the shortest stride that is left */
        for (int i = 0; i < layout->ndim; i++)
            if (!(seen >> i & 1) &&
                (axis < 0 || layout_byte_stride(layout, i) < layout_byte_stride(layout, axis)))
                axis = i;
        seen |= 1U << axis;
        const uint64_t stride = (uint64_t)layout_byte_stride(layout, axis);
        const uint64_t extent = (uint64_t)layout->shape[axis];
        if (stride <= r.bytes) {
            r.bytes += (extent - 1) * stride;
            continue;
        }
        r.count *= (double)extent;
        r.extents[r.axes] = extent;
        r.strides[r.axes++] = stride;
    }
    return r;
}

static uint64_t span_of(const name *n) { return (uint64_t)dcd_layout_span(&n->tensor.layout); }

static uint64_t end_of(const name *n) {
    return n->tensor.offset > UINT64_MAX - span_of(n) ? UINT64_MAX : n->tensor.offset + span_of(n);
}

static int compare_places(const void *first, const void *second) {
    const wire_tensor *a = &(*(name *const *)first)->tensor, *b = &(*(name *const *)second)->tensor;
    if (a->buffer != b->buffer) return a->buffer < b->buffer ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

static dcd_code survey_source(source *s, dcd_error *error) {
    uint64_t solid_to = 0, wanted_to = 0;
    s->farthest = *s->begin;
    s->base = s->farthest->tensor.offset / EXTENT_ALIGNMENT * EXTENT_ALIGNMENT;
    for (name **each = s->begin; each < s->end; each++) {
        const name *n = *each;
        const runs r = runs_of(&n->tensor.layout);
        const uint64_t end = end_of(n);
        if (r.count * (double)r.bytes > (double)span_of(n))
            return fail(error, DCD_BAD_ARGUMENT, "%s: both has gaps and overlaps itself", n->text);
        if (end > end_of(s->farthest)) s->farthest = n;
        if (n->tensor.offset > solid_to) {
            s->shows_gaps |= wanted_to > solid_to;
            solid_to = n->tensor.offset;
        }
        if (end > wanted_to) wanted_to = end;
        if (r.axes > 0 || end <= solid_to) continue;
        s->covered += end - solid_to;
        solid_to = end;
    }
    s->shows_gaps |= wanted_to > solid_to;
    return DCD_OK;
}

dcd_code placement_survey(placement *p, const name_list *list, dcd_error *error) {
    p->tensors = calloc(list->count + 1, sizeof(name *));
    p->sources = calloc(list->count + 1, sizeof *p->sources);
    if (!p->tensors || !p->sources)
        return fail(error, DCD_OUT_OF_MEMORY, "no host memory to publish");
    name **end = p->tensors;
    for (size_t i = 0; i < list->count; i++)
        if (list->names[i]->kind == NAME_TENSOR) *end++ = list->names[i];
    qsort(p->tensors, (size_t)(end - p->tensors), sizeof(name *), compare_places);
    for (name **next = p->tensors; next < end;) {
        source *s = &p->sources[p->source_count++];
        s->begin = next;
        while (next < end && (*next)->tensor.buffer == (*s->begin)->tensor.buffer) next++;
        s->end = next;
        TRY(survey_source(s, error));
    }
    return DCD_OK;
}

static dcd_code find_buffer(placement *p, source *s) {
    const wire_tensor *tensor = &s->farthest->tensor;
    TRY(buffer_find(p->publisher->heap, p->publisher, tensor->buffer, &s->from, p->error));
    if (s->from->owner != p->publisher)
        return fail(p->error, DCD_BAD_HANDLE, "buffer %" PRIu64 " is not this client's own",
                    tensor->buffer);
    s->from->slab->offered = 0;
    return buffer_check_access(s->from, NULL, tensor->offset, span_of(s->farthest), p->error);
}

static bool may_stay(const placement *p, const source *s) {
    const buffer *b = s->from;
    /* A step that pins the buffer may have been prepared to write it. */
    return b->slab->pool == p->target && !s->shows_gaps && (b->sealed || b->pins == 0);
}

static bool is_whole(const placement *p, const source *s) {
    return may_stay(p, s) && !s->from->sealed && s->covered == s->from->size;
}

static dcd_code count_offer(placement *p, source *s) {
    if (is_whole(p, s)) s->from->slab->offered += extent_bytes(s->covered);
    return DCD_OK;
}

/* A mapping shows the whole slab. A buffer that could stay still moves if the publisher has room
 * for it among mappable tensors, or many small publishes would take a slab each. */
static bool may_be_mapped(const buffer *b) {
    const slab *whole = b->slab;
    if (whole->exposed) return b->sealed;
    return whole->offered == whole->space.used && !whole->soiled &&
           !slabs_have_exposed_room(b->owner, b->size);
}

static dcd_code settle_place(placement *p, source *s) {
    buffer *place = s->from;
    if (!may_stay(p, s) || (p->target == POOL_MAPPABLE_WEIGHTS && !may_be_mapped(s->from))) {
        buffer *copy;
        TRY(buffer_reserve_copy(p->publisher, p->target, end_of(s->farthest) - s->base, &copy,
                                p->error));
        TRY(pins_adopt(p->pins, copy, p->error));
        if (is_whole(p, s))
            place->twin = copy; /* so it keeps its handle */
        else
            place = copy;
        s->copy = copy;
        p->has_copies = true;
    }
    for (name **n = s->begin; n < s->end; n++) {
        (*n)->buffer = place;
        (*n)->tensor.buffer = place->id;
        if (s->copy) (*n)->tensor.offset -= s->base;
    }
    return DCD_OK;
}

step_result placement_step(placement *p) {
    static dcd_code (*const passes[])(placement *, source *) = {find_buffer, count_offer,
                                                                settle_place};
    if (p->steps_done == COUNT_OF(passes) * p->source_count) return STEP_LAST;
    source *s = &p->sources[p->steps_done % p->source_count];
    if (passes[p->steps_done++ / p->source_count](p, s) == DCD_OK) return STEP_MORE;
    error_prefix(p->error, "%s", s->farthest->text);
    return STEP_LAST;
}

/* Small copies go several to a launch. */
typedef struct copier {
    const backend *api;
    backend_stream *stream;
    copy_span spans[MAX_COPY_SPANS];
    int count;
    uint64_t copies;
} copier;

static dcd_code flush(copier *c, dcd_error *error) {
    const int count = c->count;
    c->count = 0;
    return count ? c->api->copy_spans(c->stream, c->spans, count, error) : DCD_OK;
}

static dcd_code copy_run(copier *c, const source *s, uint64_t at, uint64_t bytes,
                         dcd_error *error) {
    const copy_span span = {buffer_address(s->copy) + at, buffer_address(s->from) + s->base + at,
                            bytes};
    if (++c->copies % COPIES_QUEUED == 0) TRY(c->api->stream_wait(c->stream, error));
    if (bytes >= LARGE_RUN_BYTES) return c->api->copy(c->stream, span.dst, span.src, bytes, error);
    c->spans[c->count++] = span;
    return c->count == MAX_COPY_SPANS ? flush(c, error) : DCD_OK;
}

static dcd_code copy_source(copier *c, const source *s, dcd_error *error) {
    uint64_t copied_to = 0; /* all that is published before this offset */
    TRY(buffer_realize(s->copy, error));
    for (name **each = s->begin; each < s->end; each++) {
        const uint64_t offset = (*each)->tensor.offset, end = end_of(*each);
        const runs r = runs_of(&(*each)->tensor.layout);
        if (copied_to < offset) copied_to = offset;
        if (end <= copied_to) continue;
        if (r.axes == 0) {
            TRY(copy_run(c, s, copied_to, end - copied_to, error));
            copied_to = end;
            continue;
        }
        for (uint64_t run = 0; run < (uint64_t)r.count; run++) {
            uint64_t at = offset, rest = run;
            for (int axis = 0; axis < r.axes; rest /= r.extents[axis++])
                at += rest % r.extents[axis] * r.strides[axis];
            TRY(copy_run(c, s, at, r.bytes, error));
        }
    }
    return DCD_OK;
}

dcd_code placement_copy(const placement *p, dcd_error *error) {
    copier c = {.api = p->publisher->heap->api};
    TRY(c.api->stream_create(&c.stream, error));
    dcd_code code = DCD_OK;
    for (size_t i = 0; i < p->source_count && code == DCD_OK; i++)
        if (p->sources[i].copy) code = copy_source(&c, &p->sources[i], error);
    if (code == DCD_OK) code = flush(&c, error);
    if (code == DCD_OK) code = c.api->stream_wait(c.stream, error);
    c.api->stream_destroy(c.stream);
    return code;
}

void placement_destroy(placement *p) {
    for (size_t i = 0; p->has_copies && i < p->source_count; i++)
        if (p->sources[i].copy) p->sources[i].from->twin = NULL;
    free(p->tensors);
    free(p->sources);
}
