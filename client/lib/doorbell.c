/* The client's side of a doorbell; docs/protocol.md has the page's rules.
 *
 * The daemon's death shows only as a hang-up of the wake socket. A waiting thread looks at it
 * between sleeps. A waiting GPU stream cannot, so the first dcd_doorbell_enqueue starts a watcher,
 * which from a hang-up on answers every ring itself. */
#include "proto/wire/doorbell.h"
#include "client/lib/descriptors.h"
#include "client/lib/driver.h"
#include "client/lib/request.h"

#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    SPIN_NS = 2 * NS_PER_MS,
    YIELD_NS = 200 * NS_PER_US,
    SLEEP_NS = 50 * NS_PER_MS,
    RELEASE_MS = 1,
};

struct dcd_doorbell {
    dcd_client *client;
    uint64_t handle;
    doorbell_page *page;
    int wake;
    bool spins;
    int64_t failed_call;
    atomic_bool gone, closing;

    const gpu_driver *driver; /* set once a stream can ring, and then the watcher runs */
    gpu_view view;
    pthread_t watcher;
};

static dcd_code check_doorbell(const dcd_doorbell *doorbell, dcd_error *error) {
    REQUIRE(doorbell);
    return refuse_if_forked(error);
}

static dcd_code check_alive(const dcd_doorbell *doorbell, dcd_error *error) {
    if (!doorbell->gone) return DCD_OK;
    return fail(error, DCD_DISCONNECTED,
                "the doorbell is dead: the daemon at %s is gone, or no longer knows this client",
                doorbell->client->url.text);
}

static void look_for_hang_up(dcd_doorbell *doorbell, int timeout_ms) {
    struct pollfd wake = {.fd = doorbell->wake, .events = POLLRDHUP};
    if (poll(&wake, 1, timeout_ms) > 0) doorbell->gone = true;
}

/* A full socket is fine: the daemon has bytes enough to wake it. */
static void wake_daemon(dcd_doorbell *doorbell) {
    if (send(doorbell->wake, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 && errno != EAGAIN)
        look_for_hang_up(doorbell, 0);
}

static dcd_code fetch_page(dcd_doorbell *doorbell, dcd_error *error) {
    descriptor_exchange exchange;
    void *page = NULL;
    descriptors_begin(doorbell->client, "open_doorbell", &exchange);
    wire_put_uint(&exchange.message, "doorbell", doorbell->handle);
    dcd_code code = descriptors_ask(doorbell->client, &exchange, -1, 2, error);
    if (code == DCD_OK) code = map_shared(exchange.fds[0], DOORBELL_BYTES, true, &page, error);
    doorbell->page = page;
    doorbell->wake = exchange.fds[1];
    exchange.fds[1] = -1;
    descriptors_end(&exchange);
    return code;
}

static void give_back(dcd_doorbell *doorbell) {
    dcd_request *request;
    if (doorbell->handle &&
        request_begin(doorbell->client, "close_doorbell", &request, NULL) == DCD_OK) {
        wire_put_uint(&request->message, "doorbell", doorbell->handle);
        request_complete(request, NULL);
    }
    doorbell->handle = 0;
}

static dcd_code try_to_open(dcd_doorbell *doorbell, dcd_error *error) {
    dcd_request *request;
    TRY(request_begin(doorbell->client, "doorbell", &request, error));
    TRY(request_complete_for(request, "doorbell", &doorbell->handle, error));
    const dcd_code code = fetch_page(doorbell, error);
    if (code != DCD_OK) give_back(doorbell);
    return code;
}

dcd_code dcd_doorbell_open(dcd_client *client, dcd_doorbell **doorbell, dcd_error *error) {
    REQUIRE(doorbell);
    *doorbell = NULL;
    TRY(require_feature(client, "doorbells", error));
    dcd_doorbell *made = malloc(sizeof *made);
    if (!made) return fail_no_memory(error);
    *made = (dcd_doorbell){
        .client = client, .wake = -1, .spins = has_cores_to_spin(), .failed_call = -1};
    dcd_code code = DCD_BAD_HANDLE;
    for (int i = 0; i < TWO_PART_ATTEMPTS && code == DCD_BAD_HANDLE; i++)
        code = try_to_open(made, error);
    if (code != DCD_OK) {
        close_fd(&made->wake);
        free(made);
        return code;
    }
    client->references++;
    *doorbell = made;
    return DCD_OK;
}

void dcd_doorbell_close(dcd_doorbell *doorbell) {
    if (check_doorbell(doorbell, NULL) != DCD_OK) return;
    look_for_hang_up(doorbell, 0);
    if (!doorbell->gone) give_back(doorbell);
    if (doorbell->driver) {
        shutdown(doorbell->wake, SHUT_RDWR);
        doorbell->driver->unpin(doorbell->page, &doorbell->view); /* may wait for the stream */
        doorbell->closing = true;
        pthread_join(doorbell->watcher, NULL);
    }
    munmap(doorbell->page, DOORBELL_BYTES);
    close_fd(&doorbell->wake);
    client_release(doorbell->client);
    free(doorbell);
}

static dcd_code refuse_as_torn(dcd_client *client, dcd_error *error) {
    pthread_mutex_lock(&client->lock);
    failures_note_collected(&client->failures, client->failures.torn_at, DCD_OUT_OF_ORDER,
                            client->next_seq);
    pthread_mutex_unlock(&client->lock);
    return fail(error, DCD_OUT_OF_ORDER,
                "the step was not run: an engine crash cut off earlier work, whose outputs and "
                "states may be half written");
}

static dcd_code check_ring(const dcd_doorbell *doorbell, dcd_step step, dcd_error *error) {
    TRY(check_doorbell(doorbell, error));
    if (step == 0) return fail(error, DCD_BAD_HANDLE, "0 is not a step");
    if (doorbell->client->failures.torn_at) return refuse_as_torn(doorbell->client, error);
    return check_alive(doorbell, error);
}

dcd_code dcd_doorbell_ring(dcd_doorbell *doorbell, dcd_step step, uint32_t deadline_us,
                           dcd_error *error) {
    return dcd_doorbell_ring_at(doorbell, step, (dcd_sizes){0}, deadline_us, error);
}

dcd_code dcd_doorbell_ring_at(dcd_doorbell *doorbell, dcd_step step, dcd_sizes sizes,
                              uint32_t deadline_us, dcd_error *error) {
    TRY(check_ring(doorbell, step, error));
    doorbell_page *page = doorbell->page;
    if (page->step != 0) return fail(error, DCD_BUSY, "the doorbell's last run has not finished");
    atomic_store_explicit(&page->deadline_us, deadline_us, memory_order_relaxed);
    atomic_store_explicit(&page->tokens, sizes.tokens, memory_order_relaxed);
    atomic_store_explicit(&page->sequences, sizes.sequences, memory_order_relaxed);
    page->step = step; /* sequentially consistent, so `asleep` is read after it */
    if (page->asleep) wake_daemon(doorbell);
    return check_alive(doorbell, error);
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void spin(const dcd_doorbell *doorbell, uint64_t deadline) {
    const uint64_t enough = now_ns() + (doorbell->spins ? SPIN_NS : YIELD_NS);
    if (enough < deadline) deadline = enough;
    while (doorbell->page->step != 0 && now_ns() < deadline) {
        if (doorbell->spins)
            relax();
        else
            sched_yield();
    }
}

static void sleep_until_done(dcd_doorbell *doorbell, uint64_t deadline) {
    doorbell_page *page = doorbell->page;
    page->waiting = 1;
    for (uint32_t step = page->step; step != 0 && !doorbell->gone; step = page->step) {
        const uint64_t now = now_ns(), left = now < deadline ? deadline - now : 0;
        const struct timespec nap = {0, left < SLEEP_NS ? (long)left : SLEEP_NS};
        if (left > 0) syscall(SYS_futex, &page->step, FUTEX_WAIT, step, &nap, NULL, 0);
        if (page->step != 0) look_for_hang_up(doorbell, 0);
        if (left == 0) break;
    }
    page->waiting = 0;
}

static dcd_code collect_failure(dcd_doorbell *doorbell, dcd_error *error) {
    doorbell_page *page = doorbell->page;
    if (!page->failed) return DCD_OK;
    dcd_code code;
    if (!code_from_name(page->code, strnlen(page->code, sizeof page->code), &code) || !code)
        code = DCD_IO;
    error_format(error, code, "%.*s", (int)sizeof page->message - 1, page->message);
    doorbell->failed_call = page->call;
    page->failed = 0;
    return code;
}

dcd_code dcd_doorbell_wait(dcd_doorbell *doorbell, int timeout_ms, dcd_error *error) {
    TRY(check_doorbell(doorbell, error));
    const uint64_t deadline = deadline_after(timeout_ms);
    spin(doorbell, deadline);
    if (doorbell->page->step != 0) sleep_until_done(doorbell, deadline);
    if (doorbell->page->step == 0) {
        TRY(collect_failure(doorbell, error));
        /* With a watcher, the 0 may be its own. */
        return doorbell->driver ? check_alive(doorbell, error) : DCD_OK;
    }
    TRY(check_alive(doorbell, error));
    return fail(error, DCD_TIMEOUT, "the step did not finish within %d ms; it may still run",
                timeout_ms);
}

dcd_code dcd_doorbell_run(dcd_doorbell *doorbell, dcd_step step, dcd_error *error) {
    return dcd_doorbell_run_at(doorbell, step, (dcd_sizes){0}, error);
}

dcd_code dcd_doorbell_run_at(dcd_doorbell *doorbell, dcd_step step, dcd_sizes sizes,
                             dcd_error *error) {
    TRY(dcd_doorbell_ring_at(doorbell, step, sizes, 0, error));
    return dcd_doorbell_wait(doorbell, doorbell->client->timeout_ms, error);
}

int64_t dcd_doorbell_detail(const dcd_doorbell *doorbell, dcd_detail detail) {
    if (check_doorbell(doorbell, NULL) != DCD_OK) return -1;
    if (detail == DCD_QUEUE_NS) return doorbell->page->queue_ns;
    if (detail == DCD_GPU_NS) return doorbell->page->gpu_ns;
    return detail == DCD_FAILED_CALL ? doorbell->failed_call : -1;
}

/* More rings may be queued on the stream, and a graph can be replayed at any time. */
static void *watch(void *argument) {
    dcd_doorbell *doorbell = argument;
    while (!doorbell->gone) look_for_hang_up(doorbell, -1);
    do {
        doorbell->page->step = 0;
        sleep_ms(RELEASE_MS);
    } while (!doorbell->closing);
    return NULL;
}

static dcd_code let_streams_ring(dcd_doorbell *doorbell, dcd_error *error) {
    const gpu_driver *driver = NULL;
    const char *uuid;
    TRY(driver_for(doorbell->client, &driver, &uuid, error));
    TRY(driver->pin(uuid, doorbell->page, DOORBELL_BYTES, &doorbell->view, error));
    const dcd_code code = start_thread(&doorbell->watcher, watch, doorbell, error);
    if (code != DCD_OK) {
        driver->unpin(doorbell->page, &doorbell->view);
        return code;
    }
    doorbell->driver = driver;
    doorbell->page->polled = 1;
    wake_daemon(doorbell);
    return DCD_OK;
}

dcd_code dcd_doorbell_enqueue(dcd_doorbell *doorbell, dcd_step step, void *stream,
                              dcd_error *error) {
    return dcd_doorbell_enqueue_at(doorbell, step, (dcd_sizes){0}, stream, error);
}

dcd_code dcd_doorbell_enqueue_at(dcd_doorbell *doorbell, dcd_step step, dcd_sizes sizes,
                                 void *stream, dcd_error *error) {
    TRY(check_ring(doorbell, step, error));
    if (!doorbell->driver) TRY(let_streams_ring(doorbell, error));
    atomic_store_explicit(&doorbell->page->deadline_us, 0, memory_order_relaxed);
    word_store stores[MAX_RING_STORES], *next = stores;
    if (sizes.tokens)
        *next++ = (word_store){offsetof(doorbell_page, tokens), (uint32_t)sizes.tokens};
    if (sizes.sequences)
        *next++ = (word_store){offsetof(doorbell_page, sequences), (uint32_t)sizes.sequences};
    *next++ = (word_store){offsetof(doorbell_page, step), step};
    TRY(doorbell->driver->ring(&doorbell->view, stores, (int)(next - stores), stream, error));
    if (doorbell->page->asleep) wake_daemon(doorbell);
    return DCD_OK;
}

dcd_code dcd_doorbell_error(dcd_doorbell *doorbell, dcd_error *error) {
    TRY(check_doorbell(doorbell, error));
    TRY(collect_failure(doorbell, error));
    return check_alive(doorbell, error);
}
