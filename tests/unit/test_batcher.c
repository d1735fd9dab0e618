/* The batcher against a pretend model, whose result is a hash of all that it finds in a sequence's
 * pages and slot. So any wrong page, state or token changes what is drawn. */
#include "daemon/model/batcher.h"
#include "proto/ops/ops.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

enum { VOCABULARY = 50, PAGE = 4, CONTEXT = 160, MOST_PAGES = 512, MOST_SLOTS = 64, ROWS = 8 };
enum { STOP = 7, SECOND_NS = 1000000000 };

static struct {
    batcher b;
    geometry shape;
    int32_t cache[MOST_PAGES][PAGE], seats[ROWS];
    uint32_t states[MOST_SLOTS];
    struct {
        int32_t tokens[ROWS], top_tokens[ROWS * DCD_MAX_TOP_LOGPROBS];
        float logprobs[ROWS], top_logprobs[ROWS * DCD_MAX_TOP_LOGPROBS], logits[ROWS * VOCABULARY];
    } results[PASSES_IN_FLIGHT];
    uint64_t now, ids;
} world;

static uint32_t mix(uint32_t hash, int32_t token) { return hash * 1000003U + (uint32_t)token + 1; }

static uint32_t hash_of(const int32_t *tokens, int32_t count) {
    uint32_t hash = 0;
    for (int32_t i = 0; i < count; i++) hash = mix(hash, tokens[i]);
    return hash;
}

static int32_t token_after(uint32_t hash) { return (int32_t)(hash / 7 % VOCABULARY); }
static float score_after(uint32_t hash) { return (float)(hash % 65536); }

static void on_news(sequence *s) { (void)s; }
static void on_drawn(void *context, bool first, uint64_t ns) {
    (void)context, (void)first, (void)ns;
}

static void start_engine(int fd) {
    const batcher_hooks hooks = {on_news, on_drawn, NULL};
    memset(world.cache, 0x55, sizeof world.cache);
    memset(world.states, 0x55, sizeof world.states);
    assert_int_equal(batcher_create(&world.b, &world.shape, &hooks, fd, NULL), DCD_OK);
}

static void start(int32_t pages, int32_t slots) {
    world.shape = (geometry){VOCABULARY, CONTEXT, PAGE, pages, slots, ROWS, 3, 16, 32};
    start_engine(-1);
}

static int stop(void **state) {
    (void)state;
    batcher *b = &world.b;
    while (b->sequence_count > 0)
        sequence_close(b, b->active ? b->active : b->idle ? b->idle : b->cold);
    assert_int_equal(b->pages.free_count, b->pages.count);
    assert_int_equal(b->slots.free_count, b->slots.count);
    batcher_destroy(b);
    return 0;
}

/* The device runs a pass as soon as it is planned, which is as good as any time before the next. */
static void run_piece(const piece *p, int part, int *row, int *logit_row) {
    const sequence *s = p->sequence;
    for (int32_t at = p->start; at < p->start + p->count; at++) {
        const int32_t token = p->from_seat ? world.seats[s->seat] : s->t.tokens[at];
        world.cache[s->pages[at / PAGE]][at % PAGE] = token;
        uint32_t hash = 0;
        for (int32_t i = 0; i <= at; i++)
            hash = mix(hash, world.cache[s->pages[i / PAGE]][i % PAGE]);
        if (world.shape.slots > 0) {
            world.states[s->slot] = mix(world.states[s->slot], token);
            assert_int_equal(world.states[s->slot], hash);
        }
        if (at < p->start + p->count - p->rows) continue;
        const bool given = at + 1 < s->t.head->turn.prompt_end;
        world.results[part].tokens[*row] = given ? s->t.tokens[at + 1] : token_after(hash);
        world.results[part].logprobs[(*row)++] = score_after(hash);
        if (p->of_logits)
            world.results[part].logits[(size_t)(*logit_row)++ * VOCABULARY] = score_after(hash);
        else if (!given)
            world.seats[s->seat] = token_after(hash);
    }
}

static const pass *plan(void) {
    const int part = (int)(world.b.planned % PASSES_IN_FLIGHT);
    const pass *p = batcher_plan(&world.b, world.now);
    if (!p) return NULL;
    assert_in_range(p->tokens, 1, world.shape.pass_tokens);
    assert_in_range(p->piece_count, 1, ROWS);
    assert_in_range(p->rows, 0, ROWS);
    assert_in_range(p->logit_rows, 0, world.shape.logit_rows);
    for (const move *m = p->moves; m < p->moves + p->move_count; m++) {
        if (m->of_slot)
            world.states[m->to] = m->from == NONE ? 0 : world.states[m->from];
        else
            memcpy(world.cache[m->to], world.cache[m->from], sizeof world.cache[0]);
    }
    for (int i = 0; i < p->piece_count; i++)
        if (p->pieces[i].new_seat) world.seats[p->pieces[i].sequence->seat] = -1;
    for (int i = 0, row = 0, logit_row = 0; i < p->piece_count; i++)
        run_piece(&p->pieces[i], part, &row, &logit_row);
    return p;
}

static bool land(void) {
    if (world.b.landed == world.b.planned) return false;
    const __typeof__(world.results[0]) *r = &world.results[world.b.landed % PASSES_IN_FLIGHT];
    batcher_land(&world.b,
                 &(pass_results){r->tokens, r->top_tokens, r->logprobs, r->top_logprobs, r->logits},
                 world.now);
    return true;
}

static bool advance(void) {
    while (plan()) {
    }
    return land();
}

static void finish(void) {
    while (advance()) {
    }
}

static sequence *open_for(uint64_t owner, int weight, sequence *parent, int32_t length) {
    sequence *s = NULL;
    assert_int_equal(sequence_open(&world.b, owner, weight, ++world.ids, parent, length, &s, NULL),
                     DCD_OK);
    return s;
}

static sequence *fork_of(sequence *parent) {
    return open_for(parent->t.head->owner, 1, parent, parent->t.head->length);
}

/* Keeps `at` tokens, appends `count`, and asks for `results`. */
static turn_request turn_of(turn_kind kind, int32_t at, int32_t count, int32_t results) {
    static int32_t tokens[CONTEXT];
    for (int32_t i = 0; i < count; i++) tokens[i] = (int32_t)(random() % VOCABULARY);
    turn_request r = {1, kind, at, count, .tokens = tokens};
    const int32_t end = at + count;
    r.turn = (turn){
        .first = end, .limit = end + results, .prompt_end = end, .limit_end = DCD_END_MAX_TOKENS};
    if (kind == TURN_LOGITS) r.turn.first = (r.turn.limit = end + 1) - results;
    return r;
}

static void begin(sequence *s, turn_request r) {
    assert_int_equal(sequence_begin_turn(&world.b, s, &r, world.now, NULL), DCD_OK);
}

static sequence *ask(sequence *s, turn_kind kind, int32_t count, int32_t results) {
    begin(s, turn_of(kind, s->t.head->length, count, results));
    return s;
}

static void check_results(const sequence *s) {
    const transcript_head *h = s->t.head;
    for (int32_t at = h->received > 1 ? h->received : 1; h->kind != TURN_FEED && at < h->ready;
         at++) {
        const uint32_t hash = hash_of(s->t.tokens, at);
        if (h->kind == TURN_LOGITS)
            assert_true(s->logits[(size_t)(at - h->turn.first) * VOCABULARY] == score_after(hash));
        else if (at >= h->turn.prompt_end)
            assert_int_equal(s->t.tokens[at], token_after(hash));
        if (h->turn.logprobs) assert_true(s->t.scores[at].logprob == score_after(hash));
    }
}

static uint64_t tokens_read(void) { return world.b.counts.tokens_read; }

static void the_next_pass_is_planned_before_the_last_has_ended(void **state) {
    (void)state;
    start(64, 4);
    sequence *s = ask(open_for(1, 1, NULL, 0), TURN_GENERATE, 5, 10);
    assert_int_equal(plan()->tokens, 5);
    assert_true(plan()->pieces[0].from_seat);
    assert_null(plan());
    finish();
    check_results(s);
    assert_int_equal(s->t.head->length, 15);
    assert_int_equal(tokens_read(), 14);
}

static void the_usual_ends_cost_no_recomputation(void **state) {
    (void)state;
    start(64, 4);
    sequence *s = open_for(1, 1, NULL, 0);
    turn_request r = turn_of(TURN_GENERATE, 0, 20, 100);
    r.turn.stop_count = VOCABULARY / 4;
    for (int i = 0; i < r.turn.stop_count; i++) r.turn.stops[i] = i;
    begin(s, r);
    finish();
    assert_int_equal(transcript_end(&s->t), DCD_END_STOP_TOKEN);
    ask(s, TURN_GENERATE, 3, 4);
    finish();
    ask(s, TURN_GENERATE, 0, 4);
    finish();
    check_results(s);
    assert_int_equal(tokens_read(), s->t.head->length - 1);
}

static void stopping_early_recomputes_only_what_was_generated(void **state) {
    (void)state;
    start(64, 4);
    sequence *s = ask(open_for(1, 1, NULL, 0), TURN_GENERATE, 100, 20);
    finish();
    const uint64_t before = tokens_read();
    begin(s, turn_of(TURN_GENERATE, 105, 0, 1));
    finish();
    check_results(s);
    assert_int_equal(tokens_read() - before, 5);
}

static void generating_after_logits_reads_one_token_again(void **state) {
    (void)state;
    start(64, 4);
    sequence *s = ask(open_for(1, 1, NULL, 0), TURN_LOGITS, 50, 50);
    finish();
    check_results(s);
    sequence *fork = ask(fork_of(s), TURN_GENERATE, 0, 1);
    finish();
    check_results(fork);
    assert_int_equal(tokens_read(), 51);
}

static void forks_share_a_prompt_that_is_not_read_yet(void **state) {
    (void)state;
    start(64, 8);
    sequence *parent = ask(open_for(1, 1, NULL, 0), TURN_FEED, 101, 0), *forks[4];
    for (size_t i = 0; i < COUNT_OF(forks); i++)
        forks[i] = ask(fork_of(parent), TURN_GENERATE, 0, 3);
    advance();
    sequence_close(&world.b, parent);
    finish();
    for (size_t i = 0; i < COUNT_OF(forks); i++) check_results(forks[i]);
    assert_int_equal(tokens_read(), 100 + 4 * 3);
    assert_int_equal(world.b.pages.count - world.b.pages.free_count, 25 + 4);
}

static void prompts_go_in_pieces_and_a_short_one_does_not_wait(void **state) {
    (void)state;
    start(128, 0);
    sequence *talker = ask(open_for(1, 1, NULL, 0), TURN_GENERATE, 1, 100);
    advance();
    sequence *reader = ask(open_for(1, 1, NULL, 0), TURN_GENERATE, 150, 1);
    sequence *brief = ask(open_for(1, 1, NULL, 0), TURN_GENERATE, 3, 1);
    for (int passes = 0; reader->open; passes++) {
        const int32_t length = talker->t.head->length;
        const pass *p = plan();
        assert_in_range(p->tokens, 1, world.shape.piece_tokens);
        land();
        assert_int_equal(talker->t.head->length, length + 1);
        assert_int_equal(brief->open, passes == 0);
    }
}

static void clients_get_tokens_by_their_weights(void **state) {
    (void)state;
    start(MOST_PAGES, 0);
    sequence *all[2][3 * ROWS];
    for (int client = 0; client < 2; client++)
        for (int i = 0; i < 3 * ROWS; i++)
            all[client][i] =
                ask(open_for(1 + (uint64_t)client, client ? 4 : 1, NULL, 0), TURN_GENERATE, 1, 150);
    for (int i = 0; i < 100; i++) advance();
    int32_t tokens[2] = {0};
    for (int client = 0; client < 2; client++)
        for (int i = 0; i < 3 * ROWS; i++) tokens[client] += all[client][i]->t.head->length - 1;
    assert_in_range(10 * tokens[1] / tokens[0], 36, 44);
}

static void a_client_that_fills_the_pool_makes_room_for_another(void **state) {
    (void)state;
    start(MOST_PAGES, 6);
    for (int i = 0; i < 20; i++) ask(open_for(1, 1, NULL, 0), TURN_GENERATE, 2, 150);
    for (int i = 0; i < 5; i++) advance();
    sequence *newcomer = ask(open_for(2, 1, NULL, 0), TURN_GENERATE, 2, 5);
    for (int i = 0; i < 8; i++) advance();
    assert_false(newcomer->open);
    assert_int_equal(world.b.counts.set_aside, 1);
}

static void a_long_prompt_is_not_starved_by_short_ones(void **state) {
    (void)state;
    start(CONTEXT / PAGE, 0);
    sequence *shorts[3];
    for (int i = 0; i < 3; i++)
        shorts[i] = ask(open_for(2 + (uint64_t)i, 1, NULL, 0), TURN_GENERATE, 8, 5 + i);
    advance();
    sequence *whole = ask(open_for(1, 1, NULL, 0), TURN_GENERATE, CONTEXT - 1, 1);
    for (int passes = 0; whole->open; passes++) {
        assert_in_range(passes, 0, 200);
        world.now += SECOND_NS / 10;
        advance();
        for (int i = 0; i < 3; i++)
            if (!shorts[i]->open) begin(shorts[i], turn_of(TURN_GENERATE, 0, 8, 5 + 2 * i));
    }
}

static sequence *waiting_for_a_mask(int32_t prompt) {
    sequence *s = open_for(1, 1, NULL, 0);
    turn_request r = turn_of(TURN_GENERATE, 0, prompt, 5);
    r.turn.mask_each = 1;
    begin(s, r);
    return s;
}

static void a_sequence_that_waits_for_its_mask_gives_way(void **state) {
    (void)state;
    start(64, 1);
    const sequence *masked = waiting_for_a_mask(10);
    finish();
    sequence *other = ask(open_for(1, 1, NULL, 0), TURN_GENERATE, 3, 3);
    finish();
    assert_true(other->open);
    world.now += 2 * (uint64_t)SECOND_NS;
    finish();
    assert_false(other->open);
    assert_int_equal(masked->t.head->length, 10);
}

static void finish_within(int passes) {
    while (advance()) assert_true(passes-- > 0);
}

static void sequences_that_wait_for_masks_do_not_take_turns_in_the_pool(void **state) {
    (void)state;
    start(CONTEXT / PAGE, 0);
    sequence *first = waiting_for_a_mask(100);
    waiting_for_a_mask(100);
    finish();
    world.now += 2 * (uint64_t)SECOND_NS;
    sequence *other = ask(open_for(1, 1, NULL, 0), TURN_GENERATE, 100, 1);
    finish_within(20);
    assert_false(other->open);
    sequence *fork = ask(fork_of(first), TURN_GENERATE, 0, 1);
    finish_within(20);
    assert_false(fork->open);
    check_results(fork);

    sequence *scored = open_for(1, 1, NULL, 0); /* its prompt's scores need no mask */
    turn_request r = turn_of(TURN_GENERATE, 0, 9, 5);
    r.turn.mask_each = r.turn.logprobs = r.turn.first = 1;
    begin(scored, r);
    world.now += 2 * (uint64_t)SECOND_NS;
    finish();
    assert_int_equal(scored->t.head->ready, 9);
}

static void a_sequence_that_is_in_no_pass_is_not_blamed_for_a_restart(void **state) {
    (void)state;
    start(64, 0);
    const sequence *s = waiting_for_a_mask(60);
    assert_true(plan() && plan() && land());
    assert_true(s->t.head->running);
    finish();
    assert_false(s->t.head->running);
}

static void a_failed_row_fails_its_sequence_alone(void **state) {
    (void)state;
    start(64, 4);
    sequence *first = ask(open_for(1, 1, NULL, 0), TURN_GENERATE, 1, 5);
    sequence *second = ask(open_for(2, 1, NULL, 0), TURN_GENERATE, 1, 5);
    assert_ptr_equal(plan()->pieces[0].sequence, first);
    world.results[0].tokens[0] = SAMPLE_NOT_FINITE;
    finish();
    assert_int_equal(first->failure->code, DCD_BAD_INDEX);
    assert_int_equal(first->t.head->length, 1);
    assert_int_equal(second->t.head->length, 6);
    ask(first, TURN_GENERATE, 0, 3);
    finish();
    check_results(first);
}

static void a_failed_pass_fails_only_a_sequence_that_fails_alone(void **state) {
    (void)state;
    start(64, 4);
    sequence *innocent = ask(open_for(1, 1, NULL, 0), TURN_GENERATE, 5, 20);
    advance();
    sequence *guilty = ask(open_for(2, 1, NULL, 0), TURN_GENERATE, 3, 20);
    while (world.b.active) {
        while (plan()) {
        }
        const pass *oldest = &world.b.passes[world.b.landed % PASSES_IN_FLIGHT];
        bool fails = false;
        for (int i = 0; i < oldest->piece_count; i++) fails |= oldest->pieces[i].sequence == guilty;
        if (fails)
            batcher_fail(&world.b, &(dcd_error){DCD_BAD_INDEX, "a fault"});
        else
            land();
    }
    assert_non_null(guilty->failure);
    assert_int_equal(innocent->t.head->length, 25);
    check_results(innocent);
}

static void transcripts_take_memory_only_while_they_are_used(void **state) {
    (void)state;
    start(64, 4);
    sequence_close(&world.b, ask(open_for(1, 1, NULL, 0), TURN_FEED, 100, 0));
    struct stat file;
    assert_int_equal(fstat(world.b.file.fd, &file), 0);
    assert_in_range(file.st_blocks * 512, 0, 4 << 20);
}

/* ---- At random ---- */

static int32_t below(int32_t limit) { return (int32_t)(random() % limit); }

static int list_all(sequence **all) {
    sequence *const lists[] = {world.b.active, world.b.idle, world.b.cold};
    int count = 0;
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (sequence *s = lists[i]; s; s = s->next) all[count++] = s;
    assert_int_equal(count, world.b.sequence_count);
    return count;
}

static void check_holders(sequence **all, int count) {
    int32_t pages[MOST_PAGES] = {0}, slots[MOST_SLOTS] = {0}, free_pages = 0;
    for (int i = 0; i < count; i++) {
        const sequence *s = all[i];
        for (int32_t k = 0; k < s->page_count; k++) pages[s->pages[k]]++;
        if (s->slot != NONE) slots[s->slot]++;
        if (s->snapshot != NONE) slots[s->snapshot]++;
        if (s->seat != NONE) assert_ptr_equal(world.b.seats[s->seat], s);
        assert_true(s->fed <= s->page_count * PAGE);
        assert_true(!s->leader || s->page_count == 0);
    }
    for (int32_t i = 0; i < world.shape.pages; i++) free_pages += pages[i] == 0;
    assert_int_equal(free_pages, world.b.pages.free_count);
    assert_memory_equal(pages, world.b.pages.holders, (size_t)world.shape.pages * sizeof *pages);
    assert_memory_equal(slots, world.b.slots.holders, (size_t)world.shape.slots * sizeof *slots);
}

static void restart_engine(void) {
    const int fd = dup(world.b.file.fd);
    batcher_destroy(&world.b);
    start_engine(fd);
    transcript t;
    sequence *s;
    for (int32_t place = 0; transcripts_next(&world.b.file, &place, &t);) {
        t.head->crashes = 0;
        assert_int_equal(sequence_restore(&world.b, &t, (int)t.head->owner, world.now, &s, NULL),
                         DCD_OK);
    }
}

static void random_turn(sequence *s) {
    const int32_t length = s->t.head->length, at = below(3) ? length : below(length + 1);
    const int32_t room = CONTEXT - at, count = below(1 + (below(4) && room > 6 ? 6 : room));
    const int32_t end = at + count, kind = end == 0 ? TURN_FEED : below(3);
    if (kind == TURN_LOGITS) {
        begin(s, turn_of(TURN_LOGITS, at, count, 1 + below(end < 9 ? end : 9)));
    } else if (kind == TURN_FEED || end == CONTEXT) {
        begin(s, turn_of(TURN_FEED, at, count, 0));
    } else {
        turn_request r = turn_of(TURN_GENERATE, at, count, 1 + below(CONTEXT - end));
        r.turn.stops[0] = STOP;
        r.turn.stop_count = below(2);
        r.turn.mask_each = below(6) == 0;
        r.turn.logprobs = below(2);
        if (r.turn.logprobs && below(2)) r.turn.first = at;
        begin(s, r);
    }
}

static void allow(sequence *s) {
    static const uint32_t mask[2] = {1};
    if (s->open && s->t.head->turn.mask_each) transcript_set_mask(&world.b.file, &s->t, mask);
}

static void random_step(void) {
    sequence *all[64];
    const int count = list_all(all), choice = below(100);
    const uint64_t owner = 1 + (uint64_t)below(3);
    sequence *s = count ? all[below(count)] : NULL;
    check_holders(all, count);
    if (s) check_results(s);
    world.now += (uint64_t)below(SECOND_NS / 50);
    if (!s || (choice < 2 && count < 20))
        open_for(owner, (int)owner, NULL, 0);
    else if (choice < 7 && count < 20)
        open_for(s->t.head->owner, 1, s,
                 below(2) ? s->t.head->length : below(s->t.head->length + 1));
    else if (choice < 11)
        sequence_close(&world.b, s);
    else if (choice < 22)
        random_turn(s);
    else if (choice < 30)
        allow(s);
    else if (choice == 30 && below(20) == 0)
        restart_engine();
    else if (choice == 31 && below(20) == 0 && world.b.landed < world.b.planned)
        batcher_fail(&world.b, &(dcd_error){DCD_BAD_INDEX, "a fault"});
    else if (choice < 66)
        plan();
    else
        land();
}

/* However short the pool is, all work ends, with the right results. */
static void work_ends(void) {
    sequence *all[64];
    const int count = list_all(all);
    while (world.b.active) {
        for (int i = 0; i < count; i++) allow(all[i]);
        assert_true(advance());
    }
    for (int i = 0; i < count; i++) check_results(all[i]);
}

static void random_use_keeps_every_result_right(void **state) {
    const char *asked = getenv("DECODED_BATCHER_SEEDS");
    for (long seed = 0; seed < (asked ? strtol(asked, NULL, 10) : 60); seed++) {
        static const int32_t slots[] = {0, 0, 1, 2, 5, 40};
        srandom((unsigned)seed);
        start(CONTEXT / PAGE + (below(2) ? below(8) : below(200)), slots[below(COUNT_OF(slots))]);
        for (int round = 0; round < 10; round++) {
            for (int i = 0; i < 300; i++) random_step();
            work_ends();
        }
        stop(state);
    }
}

#define TEST(function) cmocka_unit_test_teardown(function, stop)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_next_pass_is_planned_before_the_last_has_ended),
        TEST(the_usual_ends_cost_no_recomputation),
        TEST(stopping_early_recomputes_only_what_was_generated),
        TEST(generating_after_logits_reads_one_token_again),
        TEST(forks_share_a_prompt_that_is_not_read_yet),
        TEST(prompts_go_in_pieces_and_a_short_one_does_not_wait),
        TEST(clients_get_tokens_by_their_weights),
        TEST(a_client_that_fills_the_pool_makes_room_for_another),
        TEST(a_long_prompt_is_not_starved_by_short_ones),
        TEST(a_sequence_that_waits_for_its_mask_gives_way),
        TEST(sequences_that_wait_for_masks_do_not_take_turns_in_the_pool),
        TEST(a_sequence_that_is_in_no_pass_is_not_blamed_for_a_restart),
        TEST(a_failed_row_fails_its_sequence_alone),
        TEST(a_failed_pass_fails_only_a_sequence_that_fails_alone),
        TEST(transcripts_take_memory_only_while_they_are_used),
        cmocka_unit_test(random_use_keeps_every_result_right),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
