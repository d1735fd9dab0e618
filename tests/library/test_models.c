/* libdecoded's builder and sequences, on a model that counts: token t is followed by t + 1. */
#include "tests/library/fixture.h"

#include <decoded/models.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>

enum { SIZE = 64, CONTEXT = 4096, BF16_ONE = 0x3F80, THREADS = 4 };

static dcd_code add_counter(const char *name, int64_t table_rows) {
    static uint16_t same[SIZE][SIZE], next[SIZE][SIZE];
    for (int t = 0; t < SIZE; t++) same[t][t] = next[(t + 1) % SIZE][t] = BF16_ONE;
    dcd_model_spec spec = DCD_MODEL_SPEC(.vocabulary = SIZE, .context = CONTEXT);
    snprintf(spec.name, sizeof spec.name, "%s", name);
    dcd_model_builder *b = dcd_model_builder_new(client, &spec);
    dcd_model_weight(b, DCD_LAYOUT(DCD_BF16, table_rows, SIZE));
    const dcd_tensor table = dcd_model_constant(b, DCD_LAYOUT(DCD_BF16, SIZE, SIZE), same);
    const dcd_tensor head = dcd_model_constant(b, DCD_LAYOUT(DCD_BF16, SIZE, SIZE), next);
    const dcd_tensor wide = dcd_model_temporary(b, DCD_LAYOUT(DCD_BF16, DCD_TOKENS, 2, SIZE));
    const dcd_tensor x = dcd_select(wide, 1, 1), none = {0};
    const dcd_tensor last = dcd_model_temporary(b, DCD_LAYOUT(DCD_BF16, DCD_SEQUENCES, SIZE));
    const dcd_tensor logits = dcd_model_temporary(b, DCD_LAYOUT(DCD_F32, DCD_SEQUENCES, SIZE));
    DCD_OP(b, "embed", DCD_T("table", table), DCD_T("ids", dcd_model_input(b, DCD_PASS_TOKEN_IDS)),
           DCD_T("out", x));
    DCD_OP(b, "embed", DCD_T("table", x), DCD_T("ids", dcd_model_input(b, DCD_PASS_ROWS)),
           DCD_T("out", last));
    DCD_OP(b, "gemv", DCD_T("w", head), DCD_T("x", last), DCD_T("bias", none), DCD_T("out", logits),
           DCD_S("out_dtype", "f32"));
    const dcd_code code = dcd_model_publish(b, logits, &error);
    dcd_model_builder_free(b);
    return code;
}

static dcd_sequence *count_from(int32_t first, int32_t tokens) {
    dcd_sequence *s = NULL;
    const dcd_generation g =
        DCD_GENERATION(.prompt = &first, .prompt_count = 1, .max_tokens = tokens);
    if (dcd_sequence_open(client, "counter", &s, NULL) == DCD_OK) dcd_generate(s, &g, NULL);
    return s;
}

/* DCD_OK at its end, and DCD_BAD_INDEX for a token that does not count on. */
static dcd_code take_tokens(dcd_sequence *s, int timeout_ms) {
    for (dcd_token token = {0}; token.end == DCD_END_NONE;) {
        size_t length;
        const int32_t *tokens = dcd_sequence_tokens(s, &length);
        const dcd_code code = dcd_next(s, timeout_ms, &token, NULL);
        if (code != DCD_OK) return code;
        if (token.id != (tokens[length - 1] + 1) % SIZE) return DCD_BAD_INDEX;
    }
    return DCD_OK;
}

static size_t length_of(const dcd_sequence *s) {
    size_t length;
    dcd_sequence_tokens(s, &length);
    return length;
}

static void views_follow_their_tensor(void **state) {
    (void)state;
    const dcd_tensor t = {7, 0, DCD_LAYOUT(DCD_F32, DCD_TOKENS, 24)};
    const dcd_tensor heads = dcd_swap(dcd_split(dcd_slice(t, 1, 4, 12), 1, 3), 0, 1);
    const dcd_layout wanted = {DCD_F32, 3, {3, DCD_TOKENS, 4}, {4, 24, 1}};
    assert_int_equal(heads.offset, 16);
    assert_memory_equal(&heads.layout, &wanted, sizeof wanted);
    assert_int_equal(dcd_join(dcd_split(t, 1, 6), 0).layout.shape[0], DCD_TOKENS_TIMES(6));
    const dcd_tensor refused[] = {dcd_slice(t, 0, 0, 1), dcd_slice(t, 1, 20, 5), dcd_split(t, 1, 5),
                                  dcd_join(heads, 1), dcd_select(dcd_swap(t, 0, 2), 0, 0)};
    for (size_t i = 0; i < sizeof refused / sizeof *refused; i++)
        assert_int_equal(refused[i].layout.ndim, -1);
}

static void a_builder_reports_its_first_mistake(void **state) {
    (void)state;
    assert_code(add_counter("counter", INT64_C(1) << 40), DCD_OUT_OF_MEMORY,
                "needs 128.0 TiB for its weights");
    assert_code(add_counter("counter", -7), DCD_BAD_ARGUMENT, "a weight");
    assert_code(add_counter("", 1), DCD_BAD_ARGUMENT, "name");
    OK(add_counter("counter", 1));
    assert_code(add_counter("counter", 1), DCD_EXISTS, "counter");
}

static void *count_in_a_thread(void *outcome) {
    dcd_sequence *s = count_from(3, 2000);
    *(dcd_code *)outcome = take_tokens(s, PATIENCE_MS);
    if (length_of(s) != 2001) *(dcd_code *)outcome = DCD_BAD_INDEX;
    dcd_sequence_close(s);
    return NULL;
}

static void threads_share_a_client_across_a_killed_engine(void **state) {
    (void)state;
    pthread_t threads[THREADS];
    dcd_code outcomes[THREADS];
    OK(add_counter("counter", 1));
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, count_in_a_thread, &outcomes[i]);
    kill(engine_pid(), SIGKILL);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < THREADS; i++) assert_int_equal(outcomes[i], DCD_OK);
}

static void one_thread_waits_for_many_generations(void **state) {
    (void)state;
    enum { MANY = 300 };
    static dcd_sequence *all[MANY];
    OK(add_counter("counter", 1));
    for (int i = 0; i < MANY; i++) all[i] = count_from(i % SIZE, 10);
    for (int ended = 0; ended < MANY;) {
        uint64_t ids[16];
        size_t named;
        OK(dcd_wait_sequences(client, PATIENCE_MS, ids, 16, &named, &error));
        for (size_t i = 0; i < named; i++) {
            dcd_sequence *s = all[ids[i] - dcd_sequence_id(all[0])];
            if (length_of(s) == 11) continue;
            const dcd_code code = take_tokens(s, 0);
            assert_true(code == DCD_OK || code == DCD_TIMEOUT);
            ended += code == DCD_OK;
        }
    }
    for (int i = 0; i < MANY; i++) dcd_sequence_close(all[i]);
}

static void a_sequence_ends_at_the_last_token_that_was_taken(void **state) {
    (void)state;
    dcd_token token;
    float logits[SIZE];
    OK(add_counter("counter", 1));
    dcd_sequence *s = count_from(5, 0);
    OK(dcd_next(s, PATIENCE_MS, &token, &error));
    const dcd_generation hot = DCD_GENERATION(.sampling.temperature = -1);
    assert_code(dcd_generate(s, &hot, &error), DCD_BAD_ARGUMENT, "temperature");
    assert_code(dcd_next(s, 0, &token, &error), DCD_BAD_ARGUMENT, "not generating");
    OK(dcd_feed_logits(s, &(int32_t){20}, 1, 1, logits, &error));
    assert_true(logits[21] == 1 && logits[20] == 0);
    assert_memory_equal(dcd_sequence_tokens(s, NULL), ((int32_t[]){5, 6, 20}), 3 * sizeof(int32_t));
    OK(dcd_generate(s, NULL, &error));
    OK(take_tokens(s, PATIENCE_MS));
    assert_int_equal(length_of(s), CONTEXT);
    dcd_sequence_close(s);
}

static void a_model_that_went_with_the_last_engine_is_not_waited_for(void **state) {
    (void)state;
    dcd_token token;
    dcd_sequence *s;
    OK(add_counter("counter", 1));
    OK(dcd_sequence_open(client, "counter", &s, &error));
    const dcd_generation g =
        DCD_GENERATION(.prompt = &(int32_t){1}, .prompt_count = 1, .mask_each = 1);
    OK(dcd_generate(s, &g, &error));
    OK(dcd_model_remove(client, "counter", &error));
    kill(engine_pid(), SIGKILL);
    assert_code(dcd_next(s, PATIENCE_MS, &token, &error), DCD_NOT_FOUND, "removed");
    dcd_sequence_close(s);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(views_follow_their_tensor),
        DAEMON_TEST(a_builder_reports_its_first_mistake),
        DAEMON_TEST(threads_share_a_client_across_a_killed_engine),
        DAEMON_TEST(one_thread_waits_for_many_generations),
        DAEMON_TEST(a_sequence_ends_at_the_last_token_that_was_taken),
        DAEMON_TEST(a_model_that_went_with_the_last_engine_is_not_waited_for),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
