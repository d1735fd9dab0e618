/* decodectl generate: token numbers in, token numbers out. */
#include "client/ctl/command.h"

#include <decoded/models.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    TOKENS,
    MAX_TOKENS,
    STOP,
    SEED,
    TOP_K,
    TEMPERATURE,
    TOP_P,
    MIN_P,
    PRESENCE,
    FREQUENCY,
    REPETITION
};

/* "1,2,3". The caller frees the list, whatever the code. */
static dcd_code read_tokens(const invocation *given, int which, int32_t **tokens, size_t *count,
                            dcd_error *error) {
    if (!given->flags[which]) return DCD_OK;
    char *text = format_text("%s", given->flags[which]), *rest = text;
    *tokens = allocate(strlen(text), sizeof **tokens);
    dcd_code code = DCD_OK;
    while (code == DCD_OK) {
        const char *word = strtok_r(NULL, ", \t\r\n", &rest);
        if (!word) break;
        int64_t token = 0;
        code = read_whole(generate_command.flags[which].name, word, 0, INT32_MAX, &token, error);
        (*tokens)[(*count)++] = (int32_t)token;
    }
    free(text);
    return code;
}

static dcd_code read_settings(const invocation *given, dcd_generation *wanted, dcd_error *error) {
    dcd_sampling *sampling = &wanted->sampling;
    float *const numbers[] = {[TEMPERATURE] = &sampling->temperature,
                              [TOP_P] = &sampling->top_p,
                              [MIN_P] = &sampling->min_p,
                              [PRESENCE] = &sampling->presence_penalty,
                              [FREQUENCY] = &sampling->frequency_penalty,
                              [REPETITION] = &sampling->repetition_penalty};
    for (int which = TEMPERATURE; which <= REPETITION; which++) {
        const char *text = given->flags[which];
        char *end;
        if (!text) continue;
        *numbers[which] = strtof(text, &end);
        if (end == text || *end || !isfinite(*numbers[which]))
            return fail(error, DCD_BAD_ARGUMENT, "--%s: got '%s', needs a number",
                        generate_command.flags[which].name, text);
        if (*numbers[which] == 0 && (which == TOP_P || which == REPETITION)) /* C's "off" */
            return fail(error, DCD_BAD_ARGUMENT, "--%s: got '%s', needs more than 0; 1 is off",
                        generate_command.flags[which].name, text);
    }
    int64_t most = 32, top_k = 0, seed = 0;
    TRY(read_whole("max-tokens", given->flags[MAX_TOKENS], 1, INT32_MAX, &most, error));
    TRY(read_whole("top-k", given->flags[TOP_K], 0, INT32_MAX, &top_k, error));
    TRY(read_whole("seed", given->flags[SEED], 0, INT64_MAX, &seed, error));
    wanted->max_tokens = (int32_t)most;
    sampling->top_k = (int32_t)top_k;
    if (!given->flags[TEMPERATURE] && (top_k || sampling->top_p != 0 || sampling->min_p != 0))
        sampling->temperature = 1;
    wanted->seeded = given->flags[SEED] != NULL;
    wanted->seed = (uint64_t)seed;
    return DCD_OK;
}

static dcd_code print_tokens(dcd_sequence *sequence, const dcd_generation *wanted,
                             dcd_error *error) {
    TRY(dcd_generate(sequence, wanted, error));
    for (dcd_token token = {0}; token.end == DCD_END_NONE;) {
        TRY(dcd_next(sequence, DCD_FOREVER, &token, error));
        printf("%d%c", token.id, token.end == DCD_END_NONE ? ',' : '\n');
        if (fflush(stdout) != 0) return fail_errno(error, "standard output");
    }
    return DCD_OK;
}

static dcd_code run_generate(const invocation *given, dcd_client *client, dcd_error *error) {
    dcd_generation wanted = DCD_GENERATION();
    int32_t *prompt = NULL, *stops = NULL;
    dcd_sequence *sequence = NULL;
    dcd_code code = read_settings(given, &wanted, error);
    if (code == DCD_OK) code = read_tokens(given, TOKENS, &prompt, &wanted.prompt_count, error);
    if (code == DCD_OK) code = read_tokens(given, STOP, &stops, &wanted.stop_count, error);
    if (code == DCD_OK && wanted.prompt_count == 0)
        code = fail(error, DCD_BAD_ARGUMENT, "needs a prompt, such as --tokens 1,2,3");
    wanted.prompt = prompt;
    wanted.stop_tokens = stops;
    if (code == DCD_OK) code = dcd_sequence_open(client, given->arguments[0], &sequence, error);
    if (code == DCD_OK) code = print_tokens(sequence, &wanted, error);
    dcd_sequence_close(sequence);
    free(prompt);
    free(stops);
    return code;
}

const command generate_command = {
    .name = "generate",
    .usage = "MODEL --tokens 1,2,3",
    .summary = "Generate tokens from a model",
    .details = "Prints the new tokens' numbers as they come, on one line. It takes the likeliest\n"
               "token each time, unless you give a temperature, --top-k, --top-p or --min-p.",
    .least = 1,
    .most = 1,
    .flags = {[TOKENS] = {"tokens", "LIST", "the prompt"},
              [MAX_TOKENS] = {"max-tokens", "N", "how many to generate at most; default 32"},
              [STOP] = {"stop-tokens", "LIST",
                        "those that end it; default the model's, '' for none"},
              [SEED] = {"seed", "N", "of the draws; default a random one"},
              [TOP_K] = {"top-k", "N", "draw from the N likeliest tokens"},
              [TEMPERATURE] = {"temperature", "X",
                               "divides the logits; 0 is greedy; default 1 for a draw"},
              [TOP_P] = {"top-p", "X", "draw from the likeliest that add up to X"},
              [MIN_P] = {"min-p", "X", "draw from those at least X times as likely as the best"},
              [PRESENCE] = {"presence-penalty", "X", "comes off a generated token's logit"},
              [FREQUENCY] = {"frequency-penalty", "X", "likewise, for each time"},
              [REPETITION] = {"repetition-penalty", "X",
                              "divides the logits of the sequence's tokens"}},
    .run_connected = run_generate,
};
