/* A stream is a queue of tasks and a thread that runs them in order. The thread starts with the
 * first task, so an idle client costs none. A graph is a list of tasks that is kept.
 *
 * `lock` guards the queue and the two flags beside it. The rest belongs to the stream's user. */
#include "kernels/cpu/stream.h"

#include "kernels/cpu/pool.h"

#include <inttypes.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

enum { SCRATCH_ALIGNMENT = 256 };

typedef struct task {
    struct task *prev, *next;
    task_function *run; /* NULL in the head of scratch memory, which is queued only to be freed */
    alignas(max_align_t) char payload[];
} task;

struct backend_graph {
    task *tasks;
};

struct backend_stream {
    pthread_mutex_t lock;
    pthread_cond_t wake, idle;
    task *queue;
    bool running, closing;

    pthread_t thread;
    bool started;
    backend_graph *capture;
};

static void *serve_stream(void *argument) {
    backend_stream *stream = argument;
    pthread_mutex_lock(&stream->lock);
    for (;;) {
        while (!stream->queue && !stream->closing) pthread_cond_wait(&stream->wake, &stream->lock);
        task *taken = stream->queue, *each, *following;
        if (!taken) break;
        stream->queue = NULL;
        stream->running = true;
        pthread_mutex_unlock(&stream->lock);

        DL_FOREACH_SAFE (taken, each, following) {
            if (each->run) each->run(each->payload);
            free(each);
        }

        pthread_mutex_lock(&stream->lock);
        stream->running = false;
        if (!stream->queue) pthread_cond_signal(&stream->idle);
    }
    pthread_mutex_unlock(&stream->lock);
    return NULL;
}

static void push(backend_stream *stream, task *added) {
    pthread_mutex_lock(&stream->lock);
    DL_APPEND(stream->queue, added);
    pthread_mutex_unlock(&stream->lock);
    pthread_cond_signal(&stream->wake);
}

dcd_code cpu_enqueue(backend_stream *stream, task_function *run, const void *payload, size_t bytes,
                     dcd_error *error) {
    if (!stream->capture && !stream->started) {
        stream->started = start_thread(&stream->thread, "cpu-stream", serve_stream, stream);
        if (!stream->started) return fail(error, DCD_OUT_OF_MEMORY, "no thread for a stream");
    }
    task *added = malloc(sizeof *added + bytes);
    if (!added) return fail(error, DCD_OUT_OF_MEMORY, "no memory to queue work");
    added->run = run;
    memcpy(added->payload, payload, bytes);
    if (stream->capture)
        DL_APPEND(stream->capture->tasks, added);
    else
        push(stream, added);
    return DCD_OK;
}

dcd_code cpu_stream_create(backend_stream **created, dcd_error *error) {
    backend_stream *stream = calloc(1, sizeof *stream);
    if (!stream) return fail(error, DCD_OUT_OF_MEMORY, "no memory for a stream");
    pthread_mutex_init(&stream->lock, NULL);
    pthread_cond_init(&stream->wake, NULL);
    pthread_cond_init(&stream->idle, NULL);
    *created = stream;
    return DCD_OK;
}

void cpu_stream_destroy(backend_stream *stream) {
    if (!stream) return;
    pthread_mutex_lock(&stream->lock);
    stream->closing = true;
    pthread_mutex_unlock(&stream->lock);
    pthread_cond_signal(&stream->wake);
    if (stream->started) pthread_join(stream->thread, NULL);
    cpu_graph_destroy(stream->capture);
    pthread_cond_destroy(&stream->idle);
    pthread_cond_destroy(&stream->wake);
    pthread_mutex_destroy(&stream->lock);
    free(stream);
}

/* For what a GPU cannot do during a capture, so that the mistake shows on the CPU too. */
static dcd_code refuse_in_capture(const backend_stream *stream, dcd_error *error) {
    if (stream->capture) return fail(error, DCD_BAD_ARGUMENT, "the stream is being captured");
    return DCD_OK;
}

dcd_code cpu_stream_wait(backend_stream *stream, dcd_error *error) {
    TRY(refuse_in_capture(stream, error));
    pthread_mutex_lock(&stream->lock);
    while (stream->queue || stream->running) pthread_cond_wait(&stream->idle, &stream->lock);
    pthread_mutex_unlock(&stream->lock);
    return DCD_OK;
}

/* Scratch memory carries the task that frees it, so that freeing can neither fail nor block. */
dcd_code cpu_scratch_alloc(backend_stream *stream, uint64_t bytes, void **memory,
                           dcd_error *error) {
    TRY(refuse_in_capture(stream, error));
    void *head = NULL;
    if (bytes > SIZE_MAX - SCRATCH_ALIGNMENT ||
        posix_memalign(&head, SCRATCH_ALIGNMENT, SCRATCH_ALIGNMENT + bytes) != 0)
        return fail(error, DCD_OUT_OF_MEMORY, "no memory for %" PRIu64 " bytes of scratch", bytes);
    memset(head, 0, SCRATCH_ALIGNMENT + bytes);
    *memory = (char *)head + SCRATCH_ALIGNMENT;
    return DCD_OK;
}

void cpu_scratch_free(backend_stream *stream, void *memory) {
    if (!memory) return;
    task *head = (task *)((char *)memory - SCRATCH_ALIGNMENT);
    if (stream->started)
        push(stream, head);
    else
        free(head);
}

dcd_code cpu_capture_begin(backend_stream *stream, dcd_error *error) {
    TRY(refuse_in_capture(stream, error));
    stream->capture = calloc(1, sizeof *stream->capture);
    if (!stream->capture) return fail(error, DCD_OUT_OF_MEMORY, "no memory for a graph");
    return DCD_OK;
}

dcd_code cpu_capture_end(backend_stream *stream, backend_graph **graph, dcd_error *error) {
    if (!stream->capture) return fail(error, DCD_BAD_ARGUMENT, "the stream is not being captured");
    *graph = stream->capture;
    stream->capture = NULL;
    return DCD_OK;
}

static void run_graph(const void *payload) {
    const backend_graph *graph = payload;
    const task *each, *following;
    /* Whoever sees a signal at its end may destroy the graph at once. */
    DL_FOREACH_SAFE (graph->tasks, each, following) {
        each->run(each->payload);
    }
}

dcd_code cpu_graph_launch(backend_stream *stream, backend_graph *graph, dcd_error *error) {
    TRY(refuse_in_capture(stream, error));
    return cpu_enqueue(stream, run_graph, graph, sizeof *graph, error);
}

void cpu_graph_destroy(backend_graph *graph) {
    if (!graph) return;
    task *each, *following;
    DL_FOREACH_SAFE (graph->tasks, each, following) {
        free(each);
    }
    free(graph);
}
