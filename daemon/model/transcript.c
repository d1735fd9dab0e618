/* The file is a count of the places ever used, then every place's head, then every place's body. */
#include "daemon/model/transcript.h"

#include "kernels/memfd.h"
#include "proto/layout.h"

#include <fcntl.h>
#include <math.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ALIGNMENT = 1 << 16 };

typedef struct front {
    int64_t used;
    transcript_head heads[MAX_TRANSCRIPTS];
} front;

_Static_assert(sizeof(transcript_head) == 392 && sizeof(score) == 164, "a stored format");

/* Only the compiler could reorder stores as a later process sees them. */
static void then(void) { atomic_signal_fence(memory_order_seq_cst); }

static front *front_of(const transcript_file *file) { return (front *)file->memory; }

static uint64_t body_offset(const transcript_file *file, int32_t place) {
    return round_up(sizeof(front), ALIGNMENT) + (uint64_t)place * file->body_bytes;
}

static transcript transcript_at(const transcript_file *file, int32_t place) {
    transcript t = {.head = &front_of(file)->heads[place],
                    .tokens = (int32_t *)(file->memory + body_offset(file, place))};
    t.mask = (uint32_t *)(t.tokens + file->context);
    t.biases = (token_bias *)((char *)t.mask + mask_bytes(file->vocabulary));
    t.scores = (score *)(t.biases + file->vocabulary);
    return t;
}

dcd_code transcripts_open(transcript_file *file, int fd, int32_t context, int32_t vocabulary,
                          dcd_error *error) {
    const uint64_t body =
        (uint64_t)context * sizeof(int32_t) + mask_bytes(vocabulary) +
        (uint64_t)vocabulary * sizeof(token_bias) +
        (uint64_t)(context < UNREAD_SCORES ? context : UNREAD_SCORES) * sizeof(score);
    *file = (transcript_file){fd, NULL, round_up(body, ALIGNMENT), context, vocabulary, 0};
    const uint64_t size = body_offset(file, MAX_TRANSCRIPTS);
    if (fd < 0) TRY(sparse_memfd_create("decoded-transcripts", size, &file->fd, error));
    void *memory =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file->fd, 0);
    if (memory == MAP_FAILED) return fail_errno(error, "cannot map the model's sequences");
    madvise(memory, size, MADV_DONTDUMP);
    file->memory = memory;
    return DCD_OK;
}

void transcripts_close(transcript_file *file) {
    if (file->memory) munmap(file->memory, body_offset(file, MAX_TRANSCRIPTS));
    if (file->fd >= 0) close(file->fd);
    *file = (transcript_file){.fd = -1};
}

bool transcripts_next(transcript_file *file, int32_t *place, transcript *found) {
    while (*place < front_of(file)->used) {
        *found = transcript_at(file, (*place)++);
        transcript_head *h = found->head;
        if (h->owner == 0) continue;
        if (h->kind == TURN_GENERATE && h->ready > h->length) h->length = h->ready;
        if (h->kind == TURN_LOGITS) h->ready = h->received;
        h->crashes += h->running;
        h->running = 0;
        return true;
    }
    return false;
}

dcd_code transcript_create(transcript_file *file, uint64_t owner, uint64_t id,
                           const int32_t *tokens, int32_t length, transcript *created,
                           dcd_error *error) {
    front *f = front_of(file);
    while (file->lowest_free < f->used && f->heads[file->lowest_free].owner) file->lowest_free++;
    if (file->lowest_free == MAX_TRANSCRIPTS)
        return fail(error, DCD_LIMIT, "the model has %d open sequences, which is the limit",
                    MAX_TRANSCRIPTS);
    if (file->lowest_free == f->used) f->used++;
    *created = transcript_at(file, file->lowest_free);
    *created->head = (transcript_head){.id = id, .length = length};
    if (length > 0) memcpy(created->tokens, tokens, (size_t)length * sizeof *tokens);
    then();
    created->head->owner = owner;
    return DCD_OK;
}

void transcript_delete(transcript_file *file, const transcript *t) {
    const int32_t place = (int32_t)(t->head - front_of(file)->heads);
    t->head->owner = 0;
    if (place < file->lowest_free) file->lowest_free = place;
    fallocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)body_offset(file, place),
              (off_t)file->body_bytes);
}

void transcript_begin_turn(const transcript_file *file, const transcript *t,
                           const turn_request *r) {
    transcript_head *h = t->head;
    h->kind = TURN_FEED;
    then();
    h->length = r->at;
    then();
    if (r->count > 0) memcpy(t->tokens + r->at, r->tokens, (size_t)r->count * sizeof(int32_t));
    if (r->mask) memcpy(t->mask, r->mask, mask_bytes(file->vocabulary));
    for (size_t i = 0; i < (size_t)r->turn.bias_count; i++) {
        memcpy(&t->biases[i].token, (const char *)r->bias_tokens + 4 * i, 4);
        memcpy(&t->biases[i].bias, (const char *)r->biases + 4 * i, 4);
    }
    h->turn = r->turn;
    h->ready = h->received = r->turn.first;
    h->mask_position = r->mask ? r->turn.prompt_end : -1;
    h->running = h->crashes = 0;
    if (r->kind == TURN_GENERATE && r->turn.first == 0) { /* nothing predicts the first token */
        t->scores[0] = (score){.logprob = NAN};
        memset(t->scores[0].top_tokens, -1, sizeof t->scores[0].top_tokens);
        h->ready = 1;
    }
    then();
    h->length = r->at + r->count;
    then();
    h->kind = (int32_t)r->kind;
    then();
    h->turn_number = r->number;
}

void transcript_set_mask(const transcript_file *file, const transcript *t, const void *mask) {
    memcpy(t->mask, mask, mask_bytes(file->vocabulary));
    then();
    t->head->mask_position = t->head->length;
}

void transcript_add(const transcript *t, int32_t token, const score *s) {
    transcript_head *h = t->head;
    const bool drawn = h->ready == h->length;
    if (drawn) t->tokens[h->ready] = token;
    if (h->turn.logprobs) t->scores[h->ready % UNREAD_SCORES] = *s;
    h->running = h->crashes = 0;
    then();
    h->ready++;
    then();
    if (drawn) h->length++;
}

dcd_end transcript_end(const transcript *t) {
    const transcript_head *h = t->head;
    if (h->kind == TURN_GENERATE && h->ready > h->turn.prompt_end)
        for (int i = 0; i < h->turn.stop_count; i++)
            if (h->turn.stops[i] == t->tokens[h->ready - 1]) return DCD_END_STOP_TOKEN;
    return h->ready == h->turn.limit ? (dcd_end)h->turn.limit_end : DCD_END_NONE;
}
