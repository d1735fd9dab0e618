/* decodectl: finds the command, reads the flags and reports the result. command.h says how to add a
 * command. The common flags may stand before or after the command's name. */
#include "client/ctl/command.h"
#include "proto/wire/secret.h"

#include <getopt.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define X(name) &name##_command,
static const command *const commands[] = {COMMANDS(X)};
#undef X

enum { URL, STATS, TOKEN_FILE, TLS_CA, TIMEOUT, HELP, VERSION, COMMON_FLAGS };
static const flag common_flags[COMMON_FLAGS] = {
    [URL] = {"url", "URL", "the daemon; default $DECODED_URL, this user's, then the system's"},
    [STATS] = {"stats", "URL", "its stats socket; default $DECODED_STATS, or beside its URL"},
    [TOKEN_FILE] = {"token-file", "FILE", "the token that a daemon on TCP asks for"},
    [TLS_CA] = {"tls-ca", "FILE", "certificates to trust; default the system's"},
    [TIMEOUT] = {"timeout", "SECONDS", "how long to wait for each reply; default 60"},
    [HELP] = {"help", NULL, "show this text"},
    [VERSION] = {"version", NULL, "show the version"},
};

enum { FIRST_FLAG_CODE = 256, HELP_COLUMN = 24, MAX_TIMEOUT_SECONDS = 1000000 };

typedef struct command_line {
    const command *command;
    const char *common[COMMON_FLAGS];
    invocation given;
    char *token;
    url_text stats_url;
} command_line;

static void print_flags(const char *title, const flag *flags, int count) {
    if (flags[0].name) printf("\n%s:\n", title);
    for (int i = 0; i < count && flags[i].name; i++) {
        const int width = printf("  --%s %s", flags[i].name, flags[i].value ? flags[i].value : "");
        printf("%*s%s\n", width < HELP_COLUMN ? HELP_COLUMN - width : 1, "", flags[i].help);
    }
}

static void print_help(const command *chosen) {
    if (chosen) {
        printf("Usage: decodectl %s [FLAG...] %s\n\n%s\n", chosen->name, chosen->usage,
               chosen->summary);
        if (chosen->details) printf("\n%s\n", chosen->details);
        if (chosen->print_more_help) chosen->print_more_help();
        print_flags("Flags", chosen->flags, MAX_COMMAND_FLAGS);
    } else {
        puts("Usage: decodectl [FLAG...] COMMAND [ARGUMENT...]\n\nCommands:");
        for (size_t i = 0; i < COUNT_OF(commands); i++)
            printf("  %-10s%s\n", commands[i]->name, commands[i]->summary);
    }
    print_flags("Flags of every command", common_flags, COMMON_FLAGS);
    if (!chosen) puts("\n'decodectl COMMAND --help' describes a command.");
}

static struct option option_for(const flag *described, int index) {
    return (struct option){described->name, described->value ? required_argument : no_argument,
                           NULL, FIRST_FLAG_CODE + index};
}

/* Without a command, stops at the first word that is no flag. Leaves `optind` at the arguments. */
static dcd_code read_flags(command_line *line, int argc, char **argv, dcd_error *error) {
    struct option options[COMMON_FLAGS + MAX_COMMAND_FLAGS + 1] = {0};
    for (int i = 0; i < COMMON_FLAGS; i++) options[i] = option_for(&common_flags[i], i);
    for (int i = 0; line->command && i < MAX_COMMAND_FLAGS && line->command->flags[i].name; i++)
        options[COMMON_FLAGS + i] = option_for(&line->command->flags[i], COMMON_FLAGS + i);

    optind = 0;
    for (;;) {
        const int code = getopt_long(argc, argv, line->command ? ":h" : "+:h", options, NULL);
        if (code == -1) return DCD_OK;
        if (code == ':') return fail(error, DCD_BAD_ARGUMENT, "%s needs a value", argv[optind - 1]);
        if (code == '?' && optopt > 0 && optopt < FIRST_FLAG_CODE)
            return fail(error, DCD_BAD_ARGUMENT, "unknown flag -%c; see --help", optopt);
        if (code == '?')
            return fail(error, DCD_BAD_ARGUMENT, "unknown flag %s; see --help", argv[optind - 1]);
        const int index = code == 'h' ? HELP : code - FIRST_FLAG_CODE;
        const char **value =
            index < COMMON_FLAGS ? &line->common[index] : &line->given.flags[index - COMMON_FLAGS];
        *value = optarg ? optarg : "";
    }
}

static dcd_code read_command_line(command_line *line, int argc, char **argv, dcd_error *error) {
    TRY(read_flags(line, argc, argv, error));
    if (optind == argc) return DCD_OK;
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(argv[optind], commands[i]->name) == 0) line->command = commands[i];
    if (!line->command)
        return fail(error, DCD_BAD_ARGUMENT, "unknown command '%s'; see --help", argv[optind]);
    argc -= optind;
    argv += optind;
    TRY(read_flags(line, argc, argv, error));
    line->given.arguments = argv + optind;
    line->given.count = argc - optind;
    return DCD_OK;
}

static dcd_code read_timeout(const char *text, int32_t *timeout_ms, dcd_error *error) {
    char *end;
    const double seconds = strtod(text, &end);
    if (*end || !(seconds > 0 && seconds <= MAX_TIMEOUT_SECONDS))
        return fail(error, DCD_BAD_ARGUMENT, "--timeout: got '%s', needs seconds, up to %d", text,
                    MAX_TIMEOUT_SECONDS);
    *timeout_ms = (int32_t)ceil(seconds * 1000);
    return DCD_OK;
}

static dcd_code apply_common_flags(command_line *line, dcd_error *error) {
    invocation *given = &line->given;
    const char *const *common = line->common;
    given->url = common[URL];
    given->stats_url = common[STATS];
    given->options = (dcd_options)DCD_OPTIONS(.name = "decodectl", .tls_ca_file = common[TLS_CA]);
    if (!given->stats_url && given->url && ipc_path(given->url)) {
        snprintf(line->stats_url.text, sizeof line->stats_url.text, "%s" STATS_SUFFIX, given->url);
        given->stats_url = line->stats_url.text;
    }
    if (common[TIMEOUT]) TRY(read_timeout(common[TIMEOUT], &given->options.timeout_ms, error));
    if (!common[TOKEN_FILE]) return DCD_OK;
    TRY(secret_read(common[TOKEN_FILE], &line->token, error));
    given->options.auth = line->token;
    return DCD_OK;
}

static dcd_code run_command(const command *chosen, const invocation *given, dcd_error *error) {
    if (given->count < chosen->least || given->count > chosen->most)
        return fail(error, DCD_BAD_ARGUMENT, "usage: decodectl %s %s", chosen->name, chosen->usage);
    if (chosen->run) return chosen->run(given, error);
    dcd_client *client;
    TRY(dcd_connect(given->url, &given->options, &client, error));
    const dcd_code code = chosen->run_connected(given, client, error);
    dcd_close(client);
    return code;
}

static dcd_code run(int argc, char **argv, dcd_error *error) {
    static command_line line;
    TRY(read_command_line(&line, argc, argv, error));
    if (line.common[HELP]) {
        print_help(line.command);
    } else if (line.common[VERSION]) {
        printf("decodectl %s\n", dcd_version());
    } else if (!line.command) {
        return fail(error, DCD_BAD_ARGUMENT, "no command; see --help");
    } else {
        TRY(apply_common_flags(&line, error));
        TRY(run_command(line.command, &line.given, error));
    }
    return fflush(stdout) == 0 && !ferror(stdout) ? DCD_OK : fail_errno(error, "standard output");
}

int main(int argc, char **argv) {
    dcd_error error = {0};
    const dcd_code code = run(argc, argv, &error);
    if (code == DCD_OK) return EXIT_SUCCESS;
    fflush(stdout);
    fprintf(stderr, "decodectl: %s: ", dcd_code_name(code));
    print_safely(stderr, error.message);
    putc('\n', stderr);
    return EXIT_FAILURE;
}
