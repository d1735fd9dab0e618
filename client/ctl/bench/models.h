/* decodectl bench's rows for whole models, as clients in other processes see them. */
#ifndef DECODED_CTL_BENCH_MODELS_H
#define DECODED_CTL_BENCH_MODELS_H

#include "client/ctl/bench/bench.h"

/* ---- configs.c ---- */

typedef struct bench_model {
    const char *name;
    const char *config; /* the text of a config.json, or NULL */
    const char *folder; /* which has one then */
    bool all_rows;      /* a pattern picks the further rows too, and not only their names */
    bool tiny;          /* for the CPU, and with short prompts */
} bench_model;

extern const bench_model bench_models[]; /* ends with no name */

/* ---- generation.c ---- */

typedef enum model_measure {
    STEP_TIME,   /* from one token of every sequence to the next */
    IN_TURN,     /* the sum of that for sequences that run one after another */
    FIRST_TOKEN, /* from a prompt to its first token */
    LONGEST_GAP, /* between two tokens, while another client's prompt is read */
} model_measure;

typedef struct model_row {
    const char *name, *help;
    model_measure measure;
    int batch;    /* sequences of each client */
    int prompt;   /* tokens of each */
    int clients;  /* processes */
    bool further; /* see all_rows */
    bool sampled, by_tcp;
    int arriving; /* tokens of the prompt of LONGEST_GAP */
} model_row;

/* A model that the daemon has. */
typedef struct served_model {
    const target *daemon;
    const char *name;
    int prompt_divisor;
    double seconds; /* after which a measurement ends early */
} served_model;

/* `*profile` is dcd_model_profile's for one more pass of the row, or NULL if it has no such. */
dcd_code measure_model(const served_model *m, const model_row *row, double *us, json_t **profile,
                       dcd_error *error);

/* ---- model_report.c ---- */

typedef struct model_result {
    const char *name;
    double us;
    json_t *profile; /* may be NULL */
    double passes;   /* how many like the profile's the row has, for its arithmetic */
    double rate;     /* bytes a second that the device can read */
} model_result;

void report_model_row(report *r, const target *daemon, const model_result *found, bool profiled);

/* ---- model_rows.c ---- */

typedef struct model_request {
    char *const *patterns;
    int count;
    const char *folder; /* of a config.json, in place of bench_models */
    double seconds;
    bool profile;
} model_request;

void print_model_rows_help(void);
bool is_model_pattern(const char *pattern);
dcd_code check_model_patterns(const model_request *asked, dcd_error *error);
dcd_code run_model_rows(const target *daemon, const model_request *asked, report *r,
                        dcd_error *error);

#endif
