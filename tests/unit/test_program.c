/* Programs and workspaces, on the CPU back end. */
#include "kernels/cpu/cpu.h"
#include "kernels/program/compile.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { MOST = 8, WIDTH = 16, BYTES = MOST * WIDTH * (int)sizeof(float) };

static float source[MOST][WIDTH], target[MOST][WIDTH], other[MOST][WIDTH];
static dcd_error error;
static int failed_call;

/* A side of a copy is memory, or a temporary's number. */
typedef struct side {
    void *data;
    uint16_t temporary;
} side;

static dcd_code copies(const side (*pairs)[2], int count, program **made) {
    program_call *calls = calloc((size_t)count, sizeof *calls);
    for (int i = 0; i < count; i++) {
        op_call_init(&calls[i].call, OP_COPY);
        for (int end = 0; end < 2; end++) {
            const int tensor = end ? COPY_DST : COPY_SRC;
            calls[i].call.tensors[tensor] =
                (op_tensor){pairs[i][end].data, DCD_LAYOUT(DCD_F32, DCD_TOKENS, WIDTH)};
            calls[i].temporary[tensor] = pairs[i][end].temporary;
        }
    }
    return program_create(calls, count, (dcd_sizes){.tokens = MOST}, made, &failed_call, &error);
}

static void run(const backend *api, const program *p, int tokens) {
    device_info device;
    plan_counts counts = {0};
    planner plans;
    stream_workspace memory = {0};
    workspace_size needs = {0};
    uint64_t faults[16] = {0}, word;
    launch_site site = {.api = api, .workspace = &memory, .faults = faults};
    compiled result;
    const dcd_sizes sizes = {.tokens = tokens};
    assert_int_equal(api->open(0, &device, NULL), DCD_OK);
    assert_int_equal(api->stream_create(&site.stream, NULL), DCD_OK);
    planner_init(&plans, api, &device, 1, &counts);
    assert_int_equal(program_measure(p, sizes, &plans, &needs, &failed_call, NULL), DCD_OK);
    assert_int_equal(workspace_resize(&memory, api, site.stream, needs, NULL), DCD_OK);
    assert_int_equal(program_compile(p, sizes, &plans, &site, NULL, 0, &result, &failed_call, NULL),
                     DCD_OK);
    assert_int_equal(result.totals.ops[OP_COPY].calls, p->count);
    assert_int_equal(api->graph_launch(site.stream, result.graph, NULL), DCD_OK);
    workspace_resize(&memory, api, site.stream, (workspace_size){0}, NULL);
    api->stream_destroy(site.stream);
    api->graph_destroy(result.graph);
    planner_destroy(&plans);
    assert_int_equal(faults_take(faults, p->count, &word), -1);
}

static void temporaries_share_memory_unless_their_lives_meet(void **state) {
    (void)state;
    /* 9 lives throughout, and of 1, 2 and 3 at most two at a time. */
    const side pairs[][2] = {{{source, 0}, {0, 9}}, {{other, 0}, {0, 1}}, {{0, 1}, {0, 2}},
                             {{0, 2}, {0, 3}},      {{0, 3}, {other, 0}}, {{0, 9}, {target, 0}}};
    program *p;
    assert_int_equal(copies(pairs, COUNT_OF(pairs), &p), DCD_OK);
    assert_int_equal(p->temporary_bytes, 3 * BYTES);
    memset(source, 1, BYTES);
    memset(other, 2, BYTES);
    memset(target, 0, BYTES);
    run(&cpu_backend, p, 3);
    assert_memory_equal(target, source, 3 * sizeof *source);
    assert_true(target[3][0] == 0);
    program_free(p);
}

static void a_temporary_must_be_written_first(void **state) {
    (void)state;
    const side pairs[][2] = {{{source, 0}, {0, 1}}, {{0, 2}, {target, 0}}};
    program *p;
    assert_int_equal(copies(pairs, COUNT_OF(pairs), &p), DCD_BAD_ARGUMENT);
    assert_int_equal(failed_call, 1);
    assert_string_equal(error.message, "src: no earlier call writes this temporary");
}

/* Each write is the left or the right half of every row, and then all of it is read. */
static dcd_code read_after_halves(const int *halves, int count) {
    program_call *calls = calloc((size_t)count + 1, sizeof *calls);
    for (int i = 0; i <= count; i++) {
        const bool reads = i == count;
        op_tensor part = {NULL, DCD_LAYOUT(DCD_F32, DCD_TOKENS, WIDTH)};
        if (!reads) part.layout.shape[1] /= 2;
        if (!reads && halves[i]) part.data = (char *)32; /* half a row */
        op_call_init(&calls[i].call, OP_COPY);
        calls[i].call.tensors[COPY_SRC] = reads ? part : (op_tensor){source, part.layout};
        calls[i].call.tensors[COPY_DST] = reads ? (op_tensor){target, part.layout} : part;
        calls[i].temporary[reads ? COPY_SRC : COPY_DST] = 1;
    }
    program *p;
    TRY(program_create(calls, count + 1, (dcd_sizes){.tokens = MOST}, &p, &failed_call, &error));
    program_free(p);
    return DCD_OK;
}

static void a_temporary_must_be_written_whole(void **state) {
    (void)state;
    assert_int_equal(read_after_halves((int[]){1, 0}, 2), DCD_OK);
    assert_int_equal(read_after_halves((int[]){0}, 1), DCD_BAD_ARGUMENT);
    assert_int_equal(read_after_halves((int[]){0, 0}, 2), DCD_BAD_ARGUMENT);
    assert_int_equal(read_after_halves((int[]){1, 1}, 2), DCD_BAD_ARGUMENT);
    assert_string_equal(error.message, "src: no earlier call writes some of this temporary");
}

static void constants_are_what_no_earlier_call_writes(void **state) {
    (void)state;
    static float wide[3 * MOST][WIDTH];
    const side pairs[][2] = {{{source, 0}, {wide[MOST], 0}},     {{wide[0], 0}, {0, 1}},
                             {{wide[1], 0}, {other, 0}},         {{0, 1}, {other, 0}},
                             {{wide[2 * MOST], 0}, {source, 0}}, {{source, 0}, {target, 0}}};
    const uint32_t src = 1U << COPY_SRC, dst = 1U << COPY_DST;
    const uint32_t wanted[] = {src | dst, src, dst, 0, src | dst, dst};
    program *p;
    assert_int_equal(copies(pairs, COUNT_OF(pairs), &p), DCD_OK);
    assert_memory_equal(p->constants, wanted, sizeof wanted);
    program_free(p);
}

/* As the states of a model's layers are, so that one copy moves all of a sequence's. */
static void interleaved_tensors_do_not_count_as_written(void **state) {
    (void)state;
    static float slots[MOST][3][WIDTH];
    const int parts[] = {0, 2, 1, 2};
    program_call *calls = calloc(COUNT_OF(parts), sizeof *calls);
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        op_tensor *tensors = calls[i].call.tensors;
        op_call_init(&calls[i].call, OP_COPY);
        tensors[COPY_SRC] = (op_tensor){source, DCD_LAYOUT(DCD_F32, MOST, WIDTH)};
        tensors[COPY_DST] = (op_tensor){slots[0][parts[i]], tensors[COPY_SRC].layout};
        tensors[COPY_DST].layout.strides[0] *= 3;
    }
    program *p;
    assert_int_equal(program_create(calls, COUNT_OF(parts), (dcd_sizes){0}, &p, &failed_call, NULL),
                     DCD_OK);
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        assert_int_equal(p->constants[i] >> COPY_DST & 1, i < 3);
    program_free(p);
}

/* Joins the first two calls of three, by copying around the temporary between them. */
static dcd_code join_copies(const planned_call *calls, int count, int *joined, dcd_error *failure) {
    if (count != 3) return DCD_OK;
    *joined = 2;
    return cpu_backend.copy(calls->context.stream, calls[1].checked.args.copy.dst.data,
                            calls[0].checked.args.copy.src.data, sizeof(float), failure);
}

static void a_back_end_may_join_calls(void **state) {
    (void)state;
    const side pairs[][2] = {
        {{source, 0}, {0, 1}}, {{0, 1}, {other, 0}}, {{other, 0}, {target, 0}}};
    backend joining = cpu_backend;
    joining.join = join_copies;
    program *p;
    assert_int_equal(copies(pairs, COUNT_OF(pairs), &p), DCD_OK);
    source[0][0] = source[0][1] = 5;
    memset(other, 0, BYTES);
    run(&joining, p, 1);
    assert_true(target[0][0] == 5 && target[0][1] == 0);
    program_free(p);
}

static void no_call_scribbles_on_the_zeros_of_another(void **state) {
    (void)state;
    const op_plan plans[] = {{.workspace_bytes = 16, .zeroed_bytes = 16},
                             {.workspace_bytes = 1000},
                             {.workspace_bytes = 800, .zeroed_bytes = 512}};
    static char memory[2048];
    stream_workspace shared = {.memory = memory};
    for (size_t i = 0; i < COUNT_OF(plans); i++)
        shared.size = workspace_cover(shared.size, workspace_size_of(&plans[i]));
    assert_int_equal(workspace_total(shared.size), 512 + 1024);
    for (const op_plan *p = plans; p < plans + COUNT_OF(plans); p++)
        memset((char *)workspace_for(&shared, p) + p->zeroed_bytes, 1,
               p->workspace_bytes - p->zeroed_bytes);
    assert_null(memchr(memory + workspace_total(shared.size), 1, 512));
    for (const op_plan *p = plans; p < plans + COUNT_OF(plans); p++)
        assert_null(memchr(workspace_for(&shared, p), 1, p->zeroed_bytes));
}

static void the_first_fault_is_taken_and_all_are_cleared(void **state) {
    (void)state;
    for (int first = 0; first < 3; first++) {
        uint64_t faults[3] = {0}, word = 0;
        for (int i = first; i < 3; i++) faults[i] = 7;
        assert_int_equal(faults_take(faults, 3, &word), first);
        assert_int_equal(word, 7);
        assert_int_equal(faults_take(faults, 3, &word), -1);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(temporaries_share_memory_unless_their_lives_meet),
        cmocka_unit_test(a_temporary_must_be_written_first),
        cmocka_unit_test(a_temporary_must_be_written_whole),
        cmocka_unit_test(constants_are_what_no_earlier_call_writes),
        cmocka_unit_test(interleaved_tensors_do_not_count_as_written),
        cmocka_unit_test(a_back_end_may_join_calls),
        cmocka_unit_test(no_call_scribbles_on_the_zeros_of_another),
        cmocka_unit_test(the_first_fault_is_taken_and_all_are_cleared),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
