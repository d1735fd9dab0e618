#include "daemon/device/finish.h"

#include "daemon/device/doorbells.h"

static void count_error(scheduler *s, const job *j) {
    const int call = j->failed_call < 0 ? 0 : j->failed_call;
    usage *ops = s->setup.stats->ops;
    if (j->step && call < j->step->program->count)
        count_up(&ops[j->step->program->calls[call].call.op].errors[j->error.code], 1);
    else if (j->calls && call < j->calls->count)
        count_up(&ops[j->calls->calls[call].checked.op].errors[j->error.code], 1);
}

/* The job's GPU time is shared among its ops by their bytes, and equally among an op's calls. */
static void count_run(scheduler *s, const job *j, const call_totals *totals) {
    const uint64_t queued = j->launched_ns - j->arrived_ns, ran = j->finished_ns - j->launched_ns;
    usage *client = j->lane->usage;
    count_up(&client->calls, (uint64_t)totals->calls);
    count_up(&client->bytes, (uint64_t)totals->bytes);
    observe(&client->queue, queued);
    observe(&client->gpu, ran);
    for (int i = 0; i < OP_COUNT; i++) {
        const int calls = totals->ops[i].calls;
        if (calls == 0) continue;
        const double share = totals->bytes > 0 ? totals->ops[i].bytes / totals->bytes : 0;
        usage *op = &s->setup.stats->ops[i];
        count_up(&op->calls, (uint64_t)calls);
        count_up(&op->bytes, (uint64_t)totals->ops[i].bytes);
        observe_many(&op->queue, queued, (uint64_t)calls);
        observe_many(&op->gpu, (uint64_t)((double)ran * share / calls), (uint64_t)calls);
    }
}

static void count_job(scheduler *s, const job *j) {
    const dcd_code code = j->error.code;
    if (code != DCD_OK) count_error(s, j);
    if (j->launched_ns && totals_of(j) && (code == DCD_OK || code == DCD_BAD_INDEX))
        count_run(s, j, totals_of(j));
}

void job_finish(scheduler *s, job *j) {
    if (j->kind == JOB_RUN) count_job(s, j);
    if (j->kind == JOB_RUN && j->doorbell) {
        doorbell_answer(s, j->doorbell);
        return;
    }
    mailbox_put(&s->outbox, j);
    s->setup.notify(s->setup.context);
}
