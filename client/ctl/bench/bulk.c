/* The rows that move bytes in bulk, and their baselines. Each repeats one pass over BULK_BYTES. */
#include "client/ctl/bench/bench.h"

#include <decoded/checkpoint.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { TENSORS = 8, TENSOR_BYTES = 32 << 20, BULK_BYTES = TENSORS * TENSOR_BYTES };

struct bulk {
    dcd_client *client;
    char *data, *back; /* BULK_BYTES each */
    dcd_buffer buffer;
    char *path, *prefix; /* of a checkpoint of `data` */
    int ends[2];
};

static dcd_code write_all(int fd, const char *data, size_t size, dcd_error *error) {
    for (size_t at = 0; at < size;) {
        const ssize_t done = write(fd, data + at, size - at);
        if (done < 0) return fail_errno(error, "cannot write");
        at += (size_t)done;
    }
    return DCD_OK;
}

static void *receive_all(void *context) {
    const bulk *b = context;
    recv(b->ends[1], b->back, BULK_BYTES, MSG_WAITALL);
    return NULL;
}

dcd_code bulk_socket(bulk *b, dcd_error *error) {
    pthread_t receiver;
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, b->ends) != 0) return fail_errno(error, "socketpair");
    if (pthread_create(&receiver, NULL, receive_all, b) != 0)
        return fail(error, DCD_OUT_OF_MEMORY, "cannot start a thread");
    const dcd_code code = write_all(b->ends[0], b->data, BULK_BYTES, error);
    close(b->ends[0]);
    pthread_join(receiver, NULL);
    close(b->ends[1]);
    return code;
}

dcd_code bulk_write(bulk *b, dcd_error *error) {
    if (!b->buffer) TRY(dcd_alloc(b->client, DCD_MEMORY_DEVICE, BULK_BYTES, &b->buffer, error));
    return dcd_write(b->client, b->buffer, 0, b->data, BULK_BYTES, error);
}

dcd_code bulk_read(bulk *b, dcd_error *error) {
    if (!b->buffer) TRY(bulk_write(b, error));
    return dcd_read(b->client, b->buffer, 0, b->back, BULK_BYTES, error);
}

static dcd_code write_checkpoint(bulk *b, dcd_error *error) {
    const char *folder = getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp";
    b->path = format_text("%s/decoded-bench-XXXXXX.safetensors", folder);
    b->prefix = format_text("bench/%d/", (int)getpid());
    const int fd = mkstemps(b->path, strlen(".safetensors"));
    if (fd < 0) return fail_errno(error, "cannot make a file in %s", folder);
    json_t *tensors = json_object();
    for (int i = 0; i < TENSORS; i++)
        json_object_set_new(tensors, (char[]){(char)('0' + i), '\0'},
                            json_pack("{ss s[i] s[ii]}", "dtype", "U8", "shape", TENSOR_BYTES,
                                      "data_offsets", i * TENSOR_BYTES, (i + 1) * TENSOR_BYTES));
    char *header = json_dumps(tensors, 0);
    const uint64_t length = header ? strlen(header) : 0;
    dcd_code code = write_all(fd, (const char *)&length, sizeof length, error);
    if (code == DCD_OK) code = write_all(fd, header, length, error);
    if (code == DCD_OK) code = write_all(fd, b->data, BULK_BYTES, error);
    free(header);
    json_decref(tensors);
    close(fd);
    return code;
}

dcd_code bulk_file(bulk *b, dcd_error *error) {
    if (!b->path) TRY(write_checkpoint(b, error));
    int fd = open(b->path, O_RDONLY | O_CLOEXEC);
    const bool whole = fd >= 0 && pread(fd, b->back, BULK_BYTES,
                                        lseek(fd, 0, SEEK_END) - BULK_BYTES) == BULK_BYTES;
    const dcd_code code = whole ? DCD_OK : fail_errno(error, "cannot read %s", b->path);
    close_fd(&fd);
    return code;
}

dcd_code bulk_load(bulk *b, dcd_error *error) {
    if (!b->path) TRY(write_checkpoint(b, error));
    const dcd_load_options options = DCD_LOAD_OPTIONS(.prefix = b->prefix);
    return dcd_load(b->client, b->path, &options, NULL, error);
}

/* After a pass, and not timed: checks what arrived, and takes back what was published. */
static dcd_code check_pass(bulk *b, bulk_pass *pass, dcd_error *error) {
    if (pass == bulk_write) TRY(bulk_read(b, error));
    for (int i = 0; pass == bulk_load && i < TENSORS; i++) {
        char *name = format_text("%s%d", b->prefix, i);
        dcd_tensor tensor;
        const dcd_code code = dcd_lookup(b->client, name, &tensor, error);
        free(name);
        TRY(code);
        TRY(dcd_read(b->client, tensor.buffer, tensor.offset, b->back + i * TENSOR_BYTES,
                     TENSOR_BYTES, error));
    }
    if (pass == bulk_load) TRY(dcd_remove_prefixes(b->client, (const char **)&b->prefix, 1, error));
    if (memcmp(b->data, b->back, BULK_BYTES) != 0)
        return fail(error, DCD_IO, "other bytes arrived than were sent");
    memset(b->back, 0, BULK_BYTES);
    return DCD_OK;
}

typedef struct trial {
    process child;
    const target *daemon;
    bulk_pass *pass;
    double seconds, gb_per_s;
} trial;

/* The first pass sets up, and is not timed. */
static dcd_code repeat_passes(trial *t, bulk *b, dcd_error *error) {
    uint64_t spent_ns = 0;
    for (int passes = 0; (double)spent_ns < t->seconds * 1e9; passes++) {
        const uint64_t start = now_ns();
        TRY(t->pass(b, error));
        if (passes > 0) spent_ns += now_ns() - start;
        if (passes > 0) t->gb_per_s = (double)passes * BULK_BYTES / (double)spent_ns;
        TRY(check_pass(b, t->pass, error));
    }
    return DCD_OK;
}

static dcd_code run_trial(process *self, void *context, dcd_error *error) {
    (void)self;
    trial *t = context;
    bulk b = {0};
    TRY(dcd_connect(t->daemon->url, &t->daemon->options, &b.client, error));
    uint64_t *words = allocate(2, BULK_BYTES);
    for (size_t i = 0; i < BULK_BYTES / sizeof *words; i++) words[i] = i;
    b.data = (char *)words;
    b.back = b.data + BULK_BYTES;
    const dcd_code code = repeat_passes(t, &b, error);
    if (b.path) unlink(b.path);
    dcd_close(b.client);
    free(b.path);
    free(b.prefix);
    free(words);
    return code;
}

dcd_code measure_bulk(const target *daemon, bulk_pass *pass, double seconds, result *found,
                      dcd_error *error) {
    trial *t = share(sizeof *t);
    t->daemon = daemon;
    t->pass = pass;
    t->seconds = seconds;
    dcd_code code = process_start(&t->child, run_trial, t, error);
    if (code == DCD_OK) code = process_join(&t->child, error);
    *found = (result){.gb_per_s = t->gb_per_s};
    unshare_memory(t, sizeof *t);
    return code;
}
