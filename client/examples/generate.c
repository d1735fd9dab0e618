/* Generates from a model of the default daemon. Usage: example_generate MODEL [URL] */
#include <decoded/models.h>
#include <stdio.h>
#include <stdlib.h>

static dcd_error error;

static void check(dcd_code code) {
    if (code == DCD_OK) return;
    fprintf(stderr, "%s: %s\n", dcd_code_name(code), error.message);
    exit(1);
}

int main(int argc, char **argv) {
    dcd_client *client;
    dcd_sequence *sequence;
    check(dcd_connect(argc > 2 ? argv[2] : NULL, NULL, &client, &error));
    check(dcd_sequence_open(client, argc > 1 ? argv[1] : "chat", &sequence, &error));

    const int32_t prompt[] = {1, 2, 3};
    const dcd_generation generation =
        DCD_GENERATION(.prompt = prompt, .prompt_count = 3, .max_tokens = 32,
                       .sampling.temperature = 0.7F);
    check(dcd_generate(sequence, &generation, &error));
    dcd_token token;
    do {
        check(dcd_next(sequence, DCD_FOREVER, &token, &error));
        printf("%d\n", token.id);
    } while (token.end == DCD_END_NONE);

    dcd_sequence_close(sequence);
    dcd_close(client);
    return 0;
}
