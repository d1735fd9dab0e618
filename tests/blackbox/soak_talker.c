/* A client of test_soak.py's model "soak", which generates, forks, cancels and truncates at random.
 * No call may fail, whatever happens to the engine or the connection, and each token's
 * log-probability must be that of a fresh sequence with the same tokens.
 *
 * Usage: soak_talker URL SEED. It ends when its input does, and prints its rounds and 0. */
#include <decoded/models.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

enum { VOCABULARY = 100, LONGEST = 200, MOST_NEW = 24, BRANCHES = 3, PATIENCE_MS = 120000 };
#define TOLERANCE 0.15

static dcd_client *client;
static dcd_error error;

#define MUST(call) insist((call) == DCD_OK, #call)

static void insist(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "soak_talker: %s; the last error was: %s\n", what, error.message);
    exit(EXIT_FAILURE);
}

static size_t below(size_t limit) { return (size_t)random() % limit; }

static size_t length_of(const dcd_sequence *s) {
    size_t length;
    dcd_sequence_tokens(s, &length);
    return length;
}

static void check(const dcd_sequence *s, const dcd_token *drawn, size_t count) {
    static float logits[MOST_NEW][VOCABULARY];
    dcd_sequence *fresh;
    size_t length;
    const int32_t *tokens = dcd_sequence_tokens(s, &length);
    MUST(dcd_sequence_open(client, "soak", &fresh, &error));
    MUST(dcd_feed_logits(fresh, tokens, length - 1, count, logits[0], &error));
    dcd_sequence_close(fresh);
    for (size_t i = 0; i < count; i++) {
        double sum = 0;
        for (int k = 0; k < VOCABULARY; k++) sum += exp((double)logits[i][k]);
        insist(drawn[i].id == tokens[length - count + i], "a token is lost or repeated");
        insist(fabs(logits[i][drawn[i].id] - log(sum) - drawn[i].logprob) < TOLERANCE,
               "a log-probability is wrong");
    }
}

static void start(dcd_sequence *s) {
    static const int32_t stops[] = {0, 1, 2};
    int32_t prompt[MOST_NEW];
    const size_t count = below(MOST_NEW - 1) + (length_of(s) == 0);
    for (size_t i = 0; i < count; i++) prompt[i] = (int32_t)below(VOCABULARY);
    const dcd_generation generation =
        DCD_GENERATION(.prompt = prompt, .prompt_count = count, .max_tokens = MOST_NEW,
                       .sampling.temperature = 1, .sampling.presence_penalty = (float)below(2),
                       .stop_tokens = stops, .stop_count = 3, .logprobs = 1);
    MUST(dcd_generate(s, &generation, &error));
}

/* Takes some or all of its tokens. */
static void finish(dcd_sequence *s) {
    dcd_token drawn[MOST_NEW];
    const size_t wanted = below(2) ? MOST_NEW : 1 + below(MOST_NEW);
    size_t count = 0;
    do MUST(dcd_next(s, PATIENCE_MS, &drawn[count++], &error));
    while (count < wanted && drawn[count - 1].end == DCD_END_NONE);
    insist(count < MOST_NEW || drawn[count - 1].end != DCD_END_NONE, "a generation does not end");
    if (below(2)) MUST(dcd_cancel(s, &error));
    check(s, drawn, count);
}

static dcd_sequence *checked_round(dcd_sequence *trunk) {
    dcd_sequence *branches[BRANCHES] = {trunk};
    if (length_of(trunk) > LONGEST) MUST(dcd_truncate(trunk, below(LONGEST), &error));
    for (int i = 1; i < BRANCHES; i++)
        MUST(dcd_sequence_fork(trunk, below(2) ? DCD_ALL_TOKENS : below(length_of(trunk) + 1),
                               &branches[i], &error));
    for (int i = 0; i < BRANCHES; i++) start(branches[i]);
    const size_t kept = below(BRANCHES);
    for (size_t i = 0; i < BRANCHES; i++) {
        if (i == kept || below(2)) finish(branches[i]);
        if (i != kept) dcd_sequence_close(branches[i]);
    }
    return branches[kept];
}

int main(int argc, char **argv) {
    insist(argc == 3, "usage: soak_talker URL SEED");
    srandom((unsigned)strtoul(argv[2], NULL, 10));
    const dcd_options options =
        DCD_OPTIONS(.priority = (dcd_priority)below(3), .timeout_ms = PATIENCE_MS,
                    .connect_ms = PATIENCE_MS, .reconnect_ms = PATIENCE_MS);
    dcd_sequence *trunk;
    MUST(dcd_connect(argv[1], &options, &client, &error));
    MUST(dcd_sequence_open(client, "soak", &trunk, &error));
    int rounds = 0;
    do {
        trunk = checked_round(trunk);
        if (++rounds == 1) puts("started");
        fflush(stdout);
    } while (poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, (int)below(20)) == 0);
    printf("%d 0\n", rounds);
    dcd_sequence_close(trunk);
    dcd_close(client);
    return EXIT_SUCCESS;
}
