/* The workloads of decodectl demo and bench, each with its own float64 check. */
#ifndef DECODED_CTL_DEMO_H
#define DECODED_CTL_DEMO_H

#include "client/ctl/command.h"
#include "proto/ops/ops.h"

/* One call's tensors on the host, indexed by the constants of args.h. */
typedef struct scene {
    op_call host; /* `data` is owned */
    char shape[64];
    double bytes; /* that the call must move */
} scene;

enum { MAX_SIZES = 3 };

typedef struct demo_op {
    op_id op;
    int out;
    uint32_t resident;                     /* bit i: tensor i is a weight, a cache or a state */
    const char *size_names;                /* as in "BATCHxTOKENS" */
    int full[MAX_SIZES], small[MAX_SIZES]; /* a model's sizes, and some for the CPU */
    /* Makes seeded inputs and room for the output. */
    void (*make)(scene *made, const int *sizes);
    /* The worst relative L2 error of some rows of the output. */
    double (*error)(const op_tensor *tensors);
} demo_op;

enum { DEMO_MLA, DEMO_GEMV, DEMO_GDN, DEMO_OPS };
extern const demo_op demo_ops[DEMO_OPS];

#define BF16_ERROR_LIMIT 5e-3

void scene_make(scene *made, const demo_op *demo, const int *sizes);
void scene_free(scene *made);
/* A call with the scene's options, and no tensors yet. */
dcd_call *scene_call(const scene *made);
/* Copies one of a scene's tensors into a new buffer. */
dcd_code scene_upload(dcd_client *client, const op_tensor *host, dcd_memory memory,
                      dcd_tensor *tensor, dcd_error *error);
/* device_error unless `worst`, from the op's `error`, is within the limit. */
dcd_code demo_verdict(const demo_op *demo, double worst, dcd_error *error);

/* Adds a model through `client`, generates from it with others, and removes it. */
dcd_code demo_model(dcd_client *client, const char *url, const dcd_options *options,
                    dcd_error *error);

#endif
