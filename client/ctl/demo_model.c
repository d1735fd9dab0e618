/* The end of decodectl demo: several clients generate from one small model, with random weights. */
#include "client/ctl/demo.h"

#include <decoded/checkpoint.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

enum { CLIENTS = 4, TOKENS = 64, SHOWN_TOKENS = 10, PATIENCE_MS = 60000 };

/* Qwen3.5's architecture: three GDN layers and one of attention. */
static const char config[] =
    "{\"model_type\": \"qwen3_5_text\", \"vocab_size\": 4096, \"hidden_size\": 256,"
    " \"intermediate_size\": 512, \"num_hidden_layers\": 4, \"num_attention_heads\": 2,"
    " \"num_key_value_heads\": 1, \"head_dim\": 128, \"linear_num_key_heads\": 1,"
    " \"linear_num_value_heads\": 2, \"max_position_embeddings\": 1024}";

static dcd_code add_model(dcd_client *client, const char *name, dcd_error *error) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/decoded-demo-XXXXXX", getenv("TMPDIR") ?: "/tmp");
    if (!mkdtemp(folder)) return fail_errno(error, "cannot make a folder for the model's config");
    char *path = format_text("%s/config.json", folder);
    FILE *file = fopen(path, "we");
    const bool written = file && fputs(config, file) >= 0;
    const dcd_add_options options = DCD_ADD_OPTIONS(.name = name, .flags = DCD_ADD_RANDOM,
                                                    .pool_tokens = 4096, .pool_sequences = 8);
    const dcd_code code = file && fclose(file) == 0 && written
                              ? dcd_model_add(client, folder, &options, error)
                              : fail_errno(error, "cannot write %s", path);
    unlink(path);
    rmdir(folder);
    free(path);
    return code;
}

typedef struct speaker {
    dcd_client *client;
    dcd_sequence *sequence;
} speaker;

static dcd_code generate(speaker *speakers, dcd_error *error) {
    const int32_t prompt[] = {1, 2, 3};
    const uint64_t start = now_ns();
    for (int i = 0; i < CLIENTS; i++) {
        const dcd_generation generation =
            DCD_GENERATION(.prompt = prompt, .prompt_count = COUNT_OF(prompt), .max_tokens = TOKENS,
                           .sampling.temperature = 1, .seeded = 1, .seed = (uint64_t)i,
                           .stop_tokens = prompt, .stop_count = 0);
        TRY(dcd_generate(speakers[i].sequence, &generation, error));
    }
    for (int i = 0; i < CLIENTS; i++) {
        printf("client %d:", i + 1);
        dcd_token token = {0};
        for (int count = 0; token.end == DCD_END_NONE; count++) {
            TRY(dcd_next(speakers[i].sequence, PATIENCE_MS, &token, error));
            if (count < SHOWN_TOKENS) printf(" %4d", token.id);
        }
        puts(" ...");
    }
    const double ms = (double)(now_ns() - start) / 1e6;
    printf("\n%d tokens in %.0f ms: %.0f a second.\n", CLIENTS * TOKENS, ms,
           CLIENTS * TOKENS * 1e3 / ms);
    return DCD_OK;
}

dcd_code demo_model(dcd_client *client, const char *url, const dcd_options *options,
                    dcd_error *error) {
    char name[32];
    speaker speakers[CLIENTS] = {0};
    snprintf(name, sizeof name, "demo-%d", (int)getpid());
    printf("\nA small model with random weights, and %d clients that share its passes:\n\n",
           CLIENTS);
    TRY(add_model(client, name, error));
    dcd_code code = DCD_OK;
    for (speaker *s = speakers; s < speakers + CLIENTS && code == DCD_OK; s++) {
        code = dcd_connect(url, options, &s->client, error);
        if (code == DCD_OK) code = dcd_sequence_open(s->client, name, &s->sequence, error);
    }
    if (code == DCD_OK) code = generate(speakers, error);
    for (speaker *s = speakers; s < speakers + CLIENTS; s++) {
        dcd_sequence_close(s->sequence);
        dcd_close(s->client);
    }
    const dcd_code removed = dcd_model_remove(client, name, code == DCD_OK ? error : NULL);
    return code == DCD_OK ? removed : code;
}
