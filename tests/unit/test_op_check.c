/* The rules of op_check. call_text.h explains the notation. */
#include "tests/unit/call_text.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define MLA_COMMON                                                                                 \
    "mla_decode q=bf16[4,16,576] kv=bf16[9,64,576] out=bf16[4,16,512] lse=f32[4,16] sm_scale:0.1 "
#define TABLE MLA_COMMON "block_table=i32[4,3] kv_lens=i32[4] "
#define CSR MLA_COMMON "kv_indptr=i32[5] kv_indices=i32[20] "
#define TOPK MLA_COMMON "topk_indices=i32[4,100] "
#define FP8 TABLE "kv=e4m3[9,64,576] kv_scale=f32[] "
#define MXFP4 TABLE "kv=e2m1[9,64,288] kv_scale=e8m0[9,64,18] "
#define APPEND "mla_append rows=bf16[5,576] slots=i32[5] kv=bf16[9,64,576] "
#define QUANTIZE "quantize_fp8 x=bf16[3,50] out=e4m3[3,50] scale=f32[1] "
#define COPY "copy src=f32[6,10] dst=f32[8,10] src_rows=i32[3] dst_rows=i32[3] "
#define W4A16 "nvfp4_gemv w=e2m1[2,77,120] w_scale=e4m3[2,77,15] x=bf16[2,3,240] out=bf16[2,3,77] "
#define W4A4 W4A16 "x=e2m1[2,3,120] x_scale=e4m3[2,3,15] out=f16[2,3,77] "
#define GEMV "gemv w=f16[2,77,240] x=f16[2,3,240] out=f16[2,3,77] "
#define REQUESTS "state_indices=i32[2,3] cu_seqlens=i32[3] num_accepted_tokens=i32[2] "
#define GDN                                                                                        \
    "gdn_decode " REQUESTS "mixed_qkv=bf16[6,1024] a=bf16[6,4] b=bf16[6,4] a_log=f32[4] "          \
    "dt_bias=f32[4] state=f32[9,4,128,128] output_gate=bf16[6,4,128] norm_weight=bf16[128] "       \
    "out=bf16[6,4,128] "
#define CONV                                                                                       \
    "gdn_conv " REQUESTS "x=bf16[6,33] weight=bf16[33,4] conv_state=bf16[9,5,33] out=bf16[6,33] "

static const char *const ACCEPTED[] = {
    TABLE "-lse causal:false num_splits:7 logit_cap:30 batch_invariant:true q_fp8:auto",
    TABLE "q=f16[4,16,576] kv=f16[9,1,1,576] out=f16[4,16,512]",
    TABLE "q=bf16[4,128,576]/0,0,1 out=bf16[4,128,512] -lse",
    TABLE "out=bf16[4,16,512]/512,2048,1",
    TABLE "qo_indptr=i32[3] block_table=i32[2,0] kv_lens=i32[2] kv=bf16[0,64,576]",
    TABLE "kv=bf16[100000,64,576]",
    TABLE "kv=u8[9,64,656]",
    CSR "-kv_indices kv_lens=i32[4]",
    TOPK "qo_indptr=i32[2]",
    FP8 "q=e4m3[4,16,576] q_scale=f32[1]",
    FP8 "kv=u8[9,64,576] q_fp8:always",
    MXFP4 "kv=u8[9,64,288] kv_scale=u8[9,64,32] kv_scale@+1",
    MXFP4 "kv=u8[9,64,288]/20480,320,1 kv_scale=u8[9,64,18]/20480,320,1 kv_scale@kv+288",
    APPEND "rows=f16[5,576]",
    APPEND "kv=u8[9,64,288]/20480,320,1 kv_scale=u8[9,64,18]/20480,320,1 kv_scale@kv+288",
    QUANTIZE "x=f16[] out=u8[] scale=f32[]",
    QUANTIZE "x@+2 out@+1",
    QUANTIZE "out@x+300",
    COPY "dst=f32[6,10] dst@src+0",
    COPY "-src_rows -dst_rows dst=f32[6,10]",
    COPY "src=i64[6] dst=i64[3] -dst_rows",
    COPY "src=f32[6,10]/20,1 dst=f32[8,10]/20,1 dst@src+40",
    W4A16 "w@+1 w_scale@+3 x@+2 out@+2",
    W4A16 "w=u8[77,120] w_scale=u8[77,15] x=f16[16,240] out=f32[16,77] alpha=f32[] bias=f16[77]",
    W4A16 "x=bf16[1,3,240] expert_ids=i32[5] out=bf16[5,3,77] alpha=f32[2,1] bias=f32[2,77]",
    W4A16 "alpha=f32[2,77] out_dtype:f32 out=f32[2,3,77]",
    W4A4 "scale_layout:blocked w_scale=e4m3[2,2048] x_scale=e4m3[2,2048]",
    GEMV "w=f16[2,77,240]/0,16,1",
    GDN "a=bf16[6,4]/8,1 b=bf16[6,4]/8,1 b@a+8 dt_bias=f16[4] norm_weight=f32[128]",
    GDN "state=bf16[70000,4,128,128]/65544,16384,128,1 first_live_slot:0 activation:sigmoid",
    CONV "out@x+0 bias=f32[33] conv_state=bf16[9,8,33]",
};

static const char *const REFUSED[][2] = {
    /* names and options */
    {"softmax", "decoded has no op 'softmax'"},
    {TABLE "keys=bf16[1]", "mla_decode has no tensor 'keys'"},
    {GEMV "w_scale=e4m3[2,77,15]", "gemv has no tensor 'w_scale'"},
    {GEMV "scale_layout:plain", "gemv has no option 'scale_layout'"},
    {COPY "causal:1", "copy has no option 'causal'"},
    {CONV "scale:1", "gdn_conv has no option 'scale'"},
    {TABLE "q_fp8:sometimes", "q_fp8 has no choice 'sometimes'"},
    {TABLE "causal:2", "causal:"},
    {TABLE "num_splits:-1", "num_splits:"},
    {TABLE "num_splits:1.5", "num_splits:"},
    {TABLE "num_splits:3e9", "num_splits:"},
    {"mla_decode q=bf16[4,16,576] kv=bf16[9,64,576] out=bf16[4,16,512] block_table=i32[4,3] "
     "kv_lens=i32[4]",
     "sm_scale: missing"},
    {TABLE "sm_scale:nan", "sm_scale:"},
    {TABLE "sm_scale:1e39", "sm_scale:"},
    {TABLE "logit_cap:3x", "logit_cap:"},
    {GDN "norm_eps:-1", "norm_eps:"},
    {GDN "first_live_slot:-1", "first_live_slot:"},
    {FP8 "q_fp8:always batch_invariant:true", "q_fp8=always cannot be given with batch_invariant"},

    /* layouts */
    {QUANTIZE "x=bf16[-3,50]", "x:"},
    {QUANTIZE "x=bf16[3,50]/-50,1", "x:"},
    {QUANTIZE "x=bf16[3,50]/1,3", "x: got strides [1, 3], needs a contiguous last axis"},
    {QUANTIZE "x=bf16[3,50]/50,0", "x:"},
    {QUANTIZE "x=bf16[3,50]/4611686018427387904,1", "x:"},
    {QUANTIZE "x=bf16[3,50]/9223372036854775807,1", "x:"},
    {QUANTIZE "x=bf16[4294967296,4294967296]/0,1", "x:"},
    {QUANTIZE "x=bf16[0,4294967296,4294967296,2]/0,0,0,1", "x:"},
    {QUANTIZE "x@+1", "x:"},
    {TABLE "kv_lens@+2", "kv_lens:"},

    /* overlaps */
    {QUANTIZE "out=e4m3[3,50]/0,1", "out:"},
    {QUANTIZE "out=e4m3[3,50]/49,1", "out:"},
    {QUANTIZE "out@x+299", "out: got e4m3 [3, 50], needs memory of its own, but overlaps x"},
    {QUANTIZE "x@out+148", "out:"},
    {QUANTIZE "scale@out+148", "out:"},
    {TABLE "out=bf16[4,16,512]/512,512,1", "out:"},
    {TABLE "out=bf16[4,16,512]/8184,512,1", "out:"},
    {TABLE "out@q+0", "out:"},
    {TABLE "lse@kv_lens+12", "lse:"},
    {APPEND "kv=bf16[9,64,576]/0,576,1", "kv:"},
    {APPEND "rows@kv+1152", "kv:"},
    {APPEND "kv=u8[9,64,288]/20480,320,1 kv_scale=u8[9,64,18]/20480,320,1 kv_scale@kv+287", "kv:"},
    {APPEND "kv=u8[9,64,288]/20480,320,1 kv_scale=u8[9,64,18]/20480,320,1 kv_scale@kv+303", "kv:"},
    {COPY "dst@src+40", "dst:"},
    {COPY "dst=f32[8,10]/12,1 dst@src+0", "dst:"},
    {COPY "src=f32[6,10]/20,1 dst=f32[8,10]/21,1 dst@src+40", "dst:"},
    {COPY "dst_rows@dst+0", "dst:"},
    {GEMV "out@x+0", "out:"},
    {GDN "out@output_gate+0", "out:"},
    {GDN "state=f32[9,4,128,128]/16384,16384,128,1", "state:"},
    {CONV "out@x+66", "out:"},
    {CONV "x=bf16[6,33]/0,1 out@x+0", "out:"},
    {CONV "x@conv_state+0", "conv_state:"},

    /* mla_decode */
    {TABLE "q=f32[4,16,576]", "q: got f32 [4, 16, 576], needs "},
    {TABLE "q=bf16[4,16,512]", "q:"},
    {TABLE "q=bf16[64,576]", "q:"},
    {TABLE "q=bf16[4,0,576]", "q:"},
    {TABLE "q=bf16[4,129,576]", "q:"},
    {TABLE "q=bf16[524289,16,576]", "q:"},
    {TABLE "q=bf16[65536,16,576]", "q:"},
    {TABLE "q=f16[4,16,576]", "q:"},
    {TABLE "q=e4m3[4,16,576] q_scale=f32[]", "q:"},
    {TABLE "q@+8", "q:"},
    {TABLE "q=bf16[4,16,576]/9280,580,1", "q:"},
    {TABLE "q_scale=f32[]", "q_scale:"},
    {FP8 "q=e4m3[4,16,576]", "q_scale:"},
    {FP8 "q=e4m3[4,16,576] q_scale=f32[2]", "q_scale:"},
    {TABLE "kv=bf16[576,576]", "kv:"},
    {TABLE "kv=bf16[9,64,2,576]", "kv:"},
    {TABLE "kv=bf16[9,64,288]", "kv:"},
    {TABLE "kv=f32[9,64,576]", "kv:"},
    {TABLE "kv=e5m2[9,64,576]", "kv:"},
    {TABLE "kv=bf16[9,0,576]", "kv:"},
    {TABLE "kv=bf16[33554432,64,576]", "kv:"},
    {TABLE "kv@+2", "kv:"},
    {TABLE "kv_scale=f32[]", "kv_scale:"},
    {FP8 "kv=u8[9,64,656]", "kv_scale:"},
    {FP8 "-kv_scale", "kv_scale:"},
    {FP8 "kv_scale=bf16[]", "kv_scale:"},
    {FP8 "kv_scale=f32[1,1]", "kv_scale:"},
    {MXFP4 "-kv_scale", "kv_scale:"},
    {MXFP4 "kv_scale=e8m0[9,64,17]", "kv_scale:"},
    {MXFP4 "kv_scale=e8m0[8,64,18]", "kv_scale:"},
    {MXFP4 "kv_scale=e8m0[9,63,18]", "kv_scale:"},
    {MXFP4 "kv_scale=e4m3[9,64,18]", "kv_scale:"},
    {MLA_COMMON, "got 0 of kv_indptr, block_table and topk_indices"},
    {TABLE "kv_indptr=i32[5]", "got 2 of kv_indptr, block_table and topk_indices"},
    {TABLE "kv_indices=i32[5]", "kv_indices:"},
    {TABLE "-kv_lens", "kv_lens:"},
    {TABLE "kv_lens=i32[5]", "kv_lens:"},
    {TABLE "kv_lens=i64[4]", "kv_lens:"},
    {TABLE "block_table=i32[3,3]", "block_table:"},
    {TABLE "block_table=i32[4,33554432]", "block_table:"},
    {TABLE "qo_indptr=i32[0]", "qo_indptr:"},
    {TABLE "qo_indptr=i32[65537]", "qo_indptr:"},
    {TABLE "qo_indptr=u32[5]", "qo_indptr:"},
    {CSR "kv_indptr=i32[4]", "kv_indptr:"},
    {CSR "kv_indices=i32[4,5]", "kv_indices:"},
    {CSR "kv=bf16[9,1,576] kv_indices=i32[268435457]", "kv_indices:"},
    {TOPK "kv_lens=i32[4]", "kv_lens:"},
    {TOPK "topk_indices=i32[5,100]", "topk_indices:"},
    {TABLE "out=f16[4,16,512]", "out: got f16 [4, 16, 512], needs bf16 [4, 16, 512]"},
    {TABLE "out=bf16[4,16,576]", "out:"},
    {TABLE "out@+2", "out:"},
    {TABLE "lse=f32[16,4]", "lse:"},

    /* mla_append, quantize_fp8, copy */
    {APPEND "rows=e4m3[5,576]", "rows:"},
    {APPEND "rows=bf16[5,512]", "rows:"},
    {APPEND "rows@+2", "rows:"},
    {APPEND "slots=i32[4]", "slots:"},
    {APPEND "kv=e4m3[9,64,576]", "kv_scale:"},
    {APPEND "kv@+8", "kv:"},
    {QUANTIZE "x=f32[3,50]", "x:"},
    {QUANTIZE "out=e5m2[3,50]", "out:"},
    {QUANTIZE "out=e4m3[150]", "out:"},
    {QUANTIZE "scale=f32[3]", "scale:"},
    {COPY "src=f32[]", "src:"},
    {COPY "src=f32[2147483648,10]", "src:"},
    {COPY "src_rows=i64[3]", "src_rows:"},
    {COPY "dst_rows=i32[4]", "dst_rows:"},
    {COPY "-src_rows", "dst_rows:"},
    {COPY "-dst_rows", "dst:"},
    {COPY "dst=i32[8,10]", "dst:"},
    {COPY "dst=f32[8,11]", "dst:"},
    {COPY "dst=f32[8,10,1]", "dst:"},
    {COPY "dst=f32[2147483648,10]", "dst:"},

    /* nvfp4_gemv, gemv */
    {W4A16 "w=bf16[2,77,240]", "w:"},
    {W4A16 "w=e2m1[120]", "w:"},
    {W4A16 "w=e2m1[2,77,124]", "w:"},
    {W4A16 "w=e2m1[2,77,0]", "w:"},
    {W4A16 "w=e2m1[2,77,1073741824]", "w:"},
    {W4A16 "w=e2m1[2,2147483648,120]", "w:"},
    {W4A16 "w=e2m1[65536,77,120]", "w:"},
    {W4A16 "w=e2m1[0,77,120] expert_ids=i32[2]", "w:"},
    {W4A16 "w_scale=e4m3[2,77,16]", "w_scale:"},
    {W4A16 "w_scale=e4m3[77,15]", "w_scale:"},
    {W4A16 "w_scale=e8m0[2,77,15]", "w_scale:"},
    {W4A16 "scale_layout:blocked", "w_scale:"},
    {W4A16 "scale_layout:blocked w_scale=e4m3[2,1536]", "w_scale:"},
    {W4A16 "x=f32[2,3,240]", "x:"},
    {W4A16 "x=bf16[2,3,256]", "x:"},
    {W4A16 "x=bf16[3,3,240]", "x:"},
    {W4A16 "x=bf16[2,600000,240]", "x:"},
    {W4A16 "x_scale=e4m3[2,3,15]", "x_scale:"},
    {W4A4 "-x_scale", "x_scale:"},
    {W4A4 "x_scale=e4m3[1,3,15]", "x_scale:"},
    {W4A4 "scale_layout:blocked w_scale=e4m3[2,2048]", "x_scale:"},
    {W4A16 "alpha=f16[]", "alpha:"},
    {W4A16 "alpha=f32[2,76]", "alpha:"},
    {W4A16 "alpha=f32[2]", "alpha:"},
    {W4A16 "bias=f32[77]", "bias:"},
    {W4A16 "bias=i32[2,77]", "bias:"},
    {W4A16 "expert_ids=i64[2]", "expert_ids:"},
    {W4A16 "expert_ids=i32[65536]", "expert_ids:"},
    {W4A16 "out_dtype:f32", "out:"},
    {W4A16 "out=bf16[2,77,3]", "out:"},
    {W4A16 "out=e4m3[2,3,77]", "out:"},
    {GEMV "w=e2m1[2,77,120]", "w:"},
    {GEMV "w=f16[2,77,248]", "w:"},
    {GEMV "w=bf16[2,77,240]", "x:"},
    {GEMV "x=e2m1[2,3,120]", "x:"},

    /* gdn_decode, gdn_conv */
    {GDN "state=e4m3[9,4,128,128]", "state:"},
    {GDN "state=f32[9,4,128,64]", "state:"},
    {GDN "state=f32[9,0,128,128]", "state:"},
    {GDN "state=f32[9,1025,128,128]", "state:"},
    {GDN "state=f32[9,4,128,128]/65537,16384,128,1", "state:"},
    {GDN "mixed_qkv=f16[6,1024]", "mixed_qkv:"},
    {GDN "mixed_qkv=bf16[6,512]", "mixed_qkv:"},
    {GDN "mixed_qkv=bf16[6,896]", "mixed_qkv:"},
    {GDN "mixed_qkv=bf16[6,1280]", "mixed_qkv:"},
    {GDN "mixed_qkv=bf16[524289,1024]", "mixed_qkv:"},
    {GDN "mixed_qkv@+2", "mixed_qkv:"},
    {GDN "state_indices=i32[2,1,1]", "state_indices:"},
    {GDN "state_indices=i32[2,0]", "state_indices:"},
    {GDN "state_indices=i32[2,17]", "state_indices:"},
    {GDN "state_indices=i32[65536,1]", "state_indices:"},
    {GDN "cu_seqlens=i32[2]", "cu_seqlens:"},
    {GDN "num_accepted_tokens=i32[3]", "num_accepted_tokens:"},
    {GDN "a=bf16[5,4]", "a:"},
    {GDN "b=f32[6,4]", "b:"},
    {GDN "a_log=i32[4]", "a_log:"},
    {GDN "dt_bias=f32[2]", "dt_bias:"},
    {GDN "output_gate=bf16[6,512]", "output_gate:"},
    {GDN "output_gate@+4", "output_gate:"},
    {GDN "norm_weight=i32[128]", "norm_weight:"},
    {GDN "norm_weight@+4", "norm_weight:"},
    {GDN "out=f32[6,4,128]", "out:"},
    {GDN "out@+2", "out:"},
    {GDN "log=bf16[9,4,33,128]", "state_indices:"},
    {GDN "state_indices=i32[2] log=bf16[8,4,33,128]", "log:"},
    {GDN "conv_weight=bf16[1024,4]", "conv_state:"},
    {GDN "conv_weight=bf16[1024,4] conv_state=bf16[9,5,1024]", "conv_weight:"},
    {CONV "x=f16[6,33]", "x:"},
    {CONV "weight=bf16[4,33]", "weight:"},
    {CONV "bias=bf16[32]", "bias:"},
    {CONV "conv_state=bf16[9,4,33]", "conv_state:"},
    {CONV "conv_state=bf16[9,33,4]", "conv_state:"},
    {CONV "conv_state=f32[9,5,33]", "conv_state:"},
    {CONV "out=bf16[5,33]", "out:"},
};

static void sound_calls_are_accepted(void **state) {
    (void)state;
    expect_all(ACCEPTED, COUNT_OF(ACCEPTED), DCD_OK, false);
}

static void refusals_name_their_cause(void **state) {
    (void)state;
    expect_refusals(REFUSED, COUNT_OF(REFUSED));
}

static void expect_named(const op_call *call, const char *name) {
    op_checked checked;
    dcd_error error;
    assert_int_equal(op_check(call, &checked, &error), DCD_BAD_ARGUMENT);
    assert_memory_equal(error.message, name, strlen(name));
    assert_int_equal(error.message[strlen(name)], ':');
}

static void every_tensor_is_checked_for_presence_dtype_and_rank(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(ACCEPTED); i++) {
        op_call sound = {0};
        assert_int_equal(parse_call(ACCEPTED[i], &sound, NULL), DCD_OK);
        for (int index = 0; index < op_table[sound.op].tensor_count; index++) {
            const dcd_tensor_info *info = &op_table[sound.op].tensors[index];
            const dcd_layout usual = sound.tensors[index].layout;
            const dcd_layout broken[] = {
                {.dtype = (dcd_dtype)200, .ndim = usual.ndim},
                {.dtype = usual.dtype, .ndim = DCD_MAX_DIMS + 1},
                {.dtype = usual.dtype, .ndim = -1},
                {.dtype = DCD_NO_DTYPE},
            };
            for (size_t b = 0; usual.dtype && b < COUNT_OF(broken) - (info->optional != 0); b++) {
                op_call call = sound;
                call.tensors[index].layout = broken[b];
                expect_named(&call, info->name);
            }
        }
    }
}

static void empty_batches_are_accepted_and_marked(void **state) {
    (void)state;
    static const char *const calls[] = {
        TABLE "q=bf16[0,16,576] block_table=i32[0,3] kv_lens=i32[0] out=bf16[0,16,512] -lse",
        CSR "qo_indptr=i32[1] kv_indptr=i32[1]",
        APPEND "rows=bf16[0,576] slots=i32[0]",
        QUANTIZE "x=bf16[3,0] out=e4m3[3,0]",
        COPY "src_rows=i32[0] dst_rows=i32[0]",
        GEMV "expert_ids=i32[0] x=f16[1,3,240] out=f16[0,3,77]",
        GDN "state_indices=i32[0,3] cu_seqlens=i32[1] num_accepted_tokens=i32[0]",
        CONV "x=bf16[0,33] out=bf16[0,33]",
    };
    expect_all(calls, COUNT_OF(calls), DCD_OK, true);
}

static void small_buffers_cannot_ask_for_endless_work(void **state) {
    (void)state;
    static const char *const calls[] = {
        TABLE "kv=bf16[1,1000,576]/0,0,1 block_table=i32[4,2000000]/0,1",
        CSR "kv=bf16[1,1000,576]/0,0,1 kv_indices=i32[2000000]",
        GEMV
        "w=f16[2,100000,1024]/0,0,1 x=f16[1,1,1024] expert_ids=i32[65535] out=f16[65535,1,100000]",
        COPY "src=f32[6,1000000] dst=f32[8,1000000] src_rows=i32[9000000] dst_rows=i32[9000000]",
    };
    expect_all(calls, COUNT_OF(calls), DCD_LIMIT, false);
}

/* A decode loop grows its tables and moves its buffers, and must still hit the plan cache. */
static void a_shape_leaves_out_what_grows(void **state) {
    (void)state;
    op_checked first = {0};
    op_checked later = {0};
    dcd_error error;
    assert_int_equal(check_text(FP8, &first, &error), DCD_OK);
    assert_int_equal(check_text(FP8 "kv=e4m3[900,64,576] block_table=i32[4,200] q@+16 sm_scale:1",
                                &later, &error),
                     DCD_OK);
    assert_memory_equal(&first.shape, &later.shape, sizeof first.shape);
    assert_int_equal(check_text(FP8 "num_splits:2", &later, &error), DCD_OK);
    assert_memory_not_equal(&first.shape, &later.shape, sizeof first.shape);
}

static void a_fault_word_names_tensor_position_and_value(void **state) {
    (void)state;
    op_checked checked = {0};
    dcd_error error;
    assert_int_equal(check_text(TABLE, &checked, &error), DCD_OK);
    assert_int_equal(op_fault_error(&checked, 0, &error), DCD_OK);
    assert_int_equal(op_fault_error(&checked, FAULT_WORD(MLA_BLOCK_TABLE, 7, INT32_MIN), &error),
                     DCD_BAD_INDEX);
    assert_string_equal(error.message, "block_table[2, 1] = -2147483648 is out of range: a page "
                                       "within the request's length must be one of the cache's");
    op_fault_error(&checked, FAULT_WORD(MLA_KV_LENS, 3, 500), &error);
    assert_string_equal(error.message, "kv_lens[3] = 500 is out of range: a length needs 0 to as "
                                       "many tokens as the request's pages hold");
    op_fault_error(&checked, FAULT_WORD(MLA_KV_LENS, MAX_INDEX_ENTRIES - 1, 500), &error);
    assert_string_equal(error.message,
                        "kv_lens: 500, in entry 134217727 or a later one, is out of range: a "
                        "length needs 0 to as many tokens as the request's pages hold");
    assert_int_equal(op_fault_error(&checked, UINT64_MAX, &error), DCD_BAD_INDEX);
}

static void every_index_that_can_be_wrong_has_its_rule(void **state) {
    (void)state;
    for (int op = 0; op < OP_COUNT; op++) {
        for (int i = 0; i < op_table[op].tensor_count; i++) {
            const dcd_tensor_info *tensor = &op_table[op].tensors[i];
            if (!(tensor->traits & DCD_TRAIT_INDEX)) continue;
            const bool takes_any =
                !strcmp(tensor->name, "positions") || !strcmp(tensor->name, "live");
            dcd_error error;
            op_fault_error(&(op_checked){.op = (op_id)op}, FAULT_WORD(i, 1, 9), &error);
            assert_true(takes_any || !strstr(error.message, "manual"));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sound_calls_are_accepted),
        cmocka_unit_test(refusals_name_their_cause),
        cmocka_unit_test(every_tensor_is_checked_for_presence_dtype_and_rank),
        cmocka_unit_test(empty_batches_are_accepted_and_marked),
        cmocka_unit_test(small_buffers_cannot_ask_for_endless_work),
        cmocka_unit_test(a_shape_leaves_out_what_grows),
        cmocka_unit_test(a_fault_word_names_tensor_position_and_value),
        cmocka_unit_test(every_index_that_can_be_wrong_has_its_rule),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
