/* Waiting for requests, and collecting their results. */
#include "client/lib/request.h"

#include <sched.h>

enum { POLL_US = 300 };

/* Waking a thread takes longer than a short kernel does, so the waiter polls first. */
static void lock_when_answered(const dcd_request *request, uint64_t deadline) {
    pthread_mutex_t *lock = &request->client->lock;
    const uint64_t enough = now_ns() + POLL_US * NS_PER_US;
    if (request->state != REQUEST_ANSWERED && has_cores_to_spin()) {
        for (uint64_t now = now_ns(); now < enough && now < deadline; now = now_ns()) {
            if (request->state == REQUEST_ANSWERED && pthread_mutex_trylock(lock) == 0) return;
            sched_yield();
        }
    }
    pthread_mutex_lock(lock);
}

/* With the lock held. */
static void collect(dcd_request *request) {
    dcd_client *client = request->client;
    request->reports = false;
    if (!request->is_work) return;
    failures_note_collected(&client->failures, request->seq, request->outcome.code,
                            client->next_seq);
}

dcd_code dcd_wait(dcd_request *request, int timeout_ms, dcd_error *error) {
    REQUIRE(request);
    TRY(refuse_if_forked(error));
    dcd_client *client = request->client;
    const uint64_t deadline = deadline_after(timeout_ms);
    dcd_code code = DCD_OK;
    request->awaited = true;
    lock_when_answered(request, deadline);
    while (code == DCD_OK && request->state != REQUEST_ANSWERED)
        code = requests_sleep_on(client, &request->changed, deadline, error);
    if (code == DCD_OK) collect(request);
    request->awaited = false;
    pthread_mutex_unlock(&client->lock);
    if (code == DCD_TIMEOUT)
        return fail(error, code, "no reply within %d ms; the request may still run", timeout_ms);
    TRY(code);

    dcd_error *outcome = &request->outcome;
    if (!request->delivered && (outcome->code == DCD_OK || outcome->code == DCD_BAD_INDEX))
        outputs_deliver(&request->outputs, &request->reply.root, outcome);
    request->delivered = true;
    if (error && outcome->code != DCD_OK) *error = *outcome;
    return outcome->code;
}

int64_t dcd_request_detail(const dcd_request *request, dcd_detail detail) {
    static const char *const fields[] = {
        [DCD_QUEUE_NS] = "queue_ns", [DCD_GPU_NS] = "gpu_ns", [DCD_FAILED_CALL] = "call"};
    uint64_t value = UINT64_MAX;
    if (!request || !request->delivered || (size_t)detail >= COUNT_OF(fields)) return -1;
    wire_get_uint(&request->reply.root, fields[detail], WIRE_OPTIONAL, &value, NULL);
    return value > INT64_MAX ? -1 : (int64_t)value;
}

dcd_code request_ask(dcd_request *request, dcd_error *error) {
    TRY(request_send(request, error));
    return dcd_wait(request, request->client->timeout_ms, error);
}

dcd_code request_complete(dcd_request *request, dcd_error *error) {
    const dcd_code code = request_ask(request, error);
    dcd_request_free(request);
    return code;
}

dcd_code request_complete_for(dcd_request *request, const char *field, uint64_t *number,
                              dcd_error *error) {
    dcd_code code = request_ask(request, error);
    if (code == DCD_OK)
        code = wire_get_uint(&request->reply.root, field, WIRE_REQUIRED, number, error);
    dcd_request_free(request);
    return code;
}

static bool is_any_unanswered(const dcd_client *client, uint64_t up_to) {
    const dcd_request *oldest = client->unanswered;
    while (oldest && oldest->seq == 0) oldest = oldest->next;
    return oldest && oldest->seq <= up_to;
}

/* With the lock held. Replies may overtake each other, and after a crash the daemon knows nothing
 * of those that are being sent again. */
static dcd_code await_earlier(dcd_client *client, uint64_t seq, dcd_error *error) {
    const uint64_t deadline = deadline_after(client->timeout_ms);
    dcd_code code = DCD_OK;
    while (code == DCD_OK && is_any_unanswered(client, seq))
        code = requests_sleep_on(client, &client->room, deadline, error);
    if (code != DCD_TIMEOUT) return code;
    return fail(error, code, "no reply within %d ms; the requests may still run",
                client->timeout_ms);
}

/* With the lock held: the gravest failure that nobody has been told of, or is about to be. */
static dcd_code collect_failures(dcd_client *client, dcd_error *error) {
    failures *f = &client->failures;
    failure found = f->dropped;
    f->dropped = (failure){0};
    for (dcd_request *request = client->all; request; request = request->older) {
        if (request->state != REQUEST_ANSWERED || !request->reports || request->awaited) continue;
        failure_keep(&found, request->seq, &request->outcome);
        request->reports = false;
    }
    if (!found.seq) return DCD_OK;
    failures_note_collected(f, f->torn_at, DCD_OUT_OF_ORDER, client->next_seq);
    return fail(error, found.error.code, "an earlier request failed: %s", found.error.message);
}

static dcd_code finish_all(dcd_client *client, bool collects, dcd_error *error) {
    dcd_request *request;
    TRY(request_begin(client, "sync", &request, error));
    dcd_code code = request_send(request, error);
    pthread_mutex_lock(&client->lock);
    if (code == DCD_OK) code = await_earlier(client, request->seq, error);
    const dcd_error *own = &request->outcome;
    /* A sync has no effect, so a crash that cuts it off changes nothing. */
    if (code == DCD_OK && own->code != DCD_OK && own->code != DCD_OUTCOME_UNKNOWN)
        code = fail(error, own->code, "%s", own->message);
    if (code == DCD_OK && collects) code = collect_failures(client, error);
    pthread_mutex_unlock(&client->lock);
    dcd_request_free(request);
    return code;
}

dcd_code dcd_sync(dcd_client *client, dcd_error *error) { return finish_all(client, true, error); }

dcd_code dcd_drain(dcd_client *client, dcd_error *error) {
    return finish_all(client, false, error);
}
