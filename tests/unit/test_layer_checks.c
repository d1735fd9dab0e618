/* The rules of the fused GEMVs and of the ops around them. call_text.h explains the notation. */
#include "tests/unit/call_text.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define FP8 "fp8_gemv w=e4m3[2,200,272] x=bf16[2,40,272] out=bf16[2,40,200] "
#define W4A4                                                                                       \
    "nvfp4_gemv w=e2m1[8,16] w_scale=e4m3[8,2] x=e2m1[3,16] x_scale=e4m3[3,2] out=f16[3,8] "
#define EXPERTS                                                                                    \
    "experts x=bf16[3,64] expert_ids=i32[3,2] w_up=bf16[5,96,64] w_down=bf16[5,64,48] "            \
    "out=bf16[3,64] "
#define ROUTE_BARE "route scores=f32[3,24] expert_ids=i32[3,4] expert_weights=f32[3,4] "
#define ROUTE ROUTE_BARE "top_k:4 "
#define NORM "rms_norm x=bf16[3,2,40] weight=f32[40] out=bf16[3,2,40] "
#define EMBED "embed table=f16[9,40] ids=i32[3] out=bf16[3,40] "
#define SWIGLU "swiglu gate=f16[3,40] up=f16[3,40] out=f16[3,40] "

static const char *const ACCEPTED[] = {
    FP8 "w_scale=f32[2,2,3]",
    FP8 "w=u8[2,200,272] w_scale=f32[2,200,3] norm_weight=f16[272]",
    FP8 "activation:swiglu out=bf16[2,40,100] residual=bf16[2,40,100] residual@out+0",
    EXPERTS "residual=bf16[3,64] residual@x+0 out@x+0",
    EXPERTS "w_up=u8[5,96,32] w_up_scale=u8[5,96,4] w_down=u8[5,64,48] down_alpha=f32[5,1]",
    EXPERTS "-expert_ids expert_weights=f32[3,5]",
    ROUTE "groups:6 top_groups:1 group_score:top2 bias=bf16[24]",
    ROUTE "scores=f32[3,25] top_k:2 shared:2 shared_gate:true bias=f32[24]",
    NORM "residual=bf16[3,2,40] out@x+0",
    EMBED,
    SWIGLU "out@up+0",
};

static const char *const REFUSED[][2] = {
    {FP8 "w=bf16[2,200,272]", "w:"},
    {FP8 "w_scale=f32[2,1,3]", "w_scale:"},
    {FP8 "w_scale=f32[2,2,2]", "w_scale:"},
    {FP8 "w_scale=bf16[2,2,3]", "w_scale:"},
    {FP8 "x=u8[2,40,136]", "x:"},
    {FP8 "norm_weight=f32[256]", "norm_weight:"},
    {FP8 "norm_weight=f32[272] norm_weight@+4", "norm_weight:"},
    {FP8 "activation:swiglu", "out:"},
    {FP8 "activation:swiglu w=e4m3[2,201,272]", "w:"},
    {FP8 "residual=bf16[1,40,200]", "residual:"},
    {FP8 "residual=bf16[2,40,200] residual@out+2", "out:"},
    {FP8 "residual=f32[2,40,200] residual@out+0", "out:"},
    {FP8 "out@x+0", "out:"},
    {W4A4 "norm_weight=f32[32]", "norm_weight:"},
    {W4A4 "x=e2m1[17,16]", "x:"},
    {EXPERTS "x=bf16[3,72]", "x:"},
    {EXPERTS "x@+2", "x:"},
    {EXPERTS "w_up=bf16[5,80,64]", "w_up:"},
    {EXPERTS "w_up=bf16[4097,96,64]", "w_up:"},
    {EXPERTS "w_up=e2m1[5,96,32]", "w_up_scale: missing"},
    {EXPERTS "w_up_scale=f32[5,1,1]", "w_up_scale:"},
    {EXPERTS "w_down=bf16[4,64,48]", "w_down:"},
    {EXPERTS "w_down=bf16[5,48,64]", "w_down:"},
    {EXPERTS "up_alpha=f32[5,48]", "up_alpha:"},
    {EXPERTS "expert_ids=i32[3,33]", "expert_ids:"},
    {EXPERTS "expert_weights=f32[3,5]", "expert_weights:"},
    {EXPERTS "residual=f32[3,64]", "residual:"},
    {ROUTE_BARE, "top_k: missing"},
    {ROUTE "top_k:33", "top_k:"},
    {ROUTE "groups:8", "top_k:"},
    {ROUTE "groups:5", "groups:"},
    {ROUTE "top_groups:2", "top_groups:"},
    {ROUTE "groups:24 top_groups:4 group_score:top2", "group_score:"},
    {ROUTE "shared_gate:true", "shared:"},
    {ROUTE "scores=f32[3,1025]", "scores:"},
    {ROUTE "bias=f32[25]", "bias:"},
    {ROUTE "shared:1", "expert_ids:"},
    {NORM "x=f32[3,2,40]", "x:"},
    {NORM "weight=f32[80]", "weight:"},
    {NORM "residual=bf16[3,40]", "residual:"},
    {NORM "residual=bf16[3,2,40] residual@out+0", "residual:"},
    {EMBED "table=e4m3[9,40]", "table:"},
    {EMBED "ids=i64[3]", "ids:"},
    {SWIGLU "up=bf16[3,40]", "up:"},
    {SWIGLU "out@gate+2", "out:"},
};

static void sound_calls_are_accepted(void **state) {
    (void)state;
    expect_all(ACCEPTED, COUNT_OF(ACCEPTED), DCD_OK, false);
}

static void refusals_name_their_cause(void **state) {
    (void)state;
    expect_refusals(REFUSED, COUNT_OF(REFUSED));
}

static void many_tokens_count_as_many_passes(void **state) {
    (void)state;
    static const char *const calls[] = {
        "gemv w=bf16[100000,8192]/0,1 x=bf16[500000,8192]/0,1 out=bf16[500000,100000]",
        "experts x=bf16[500000,8192]/0,1 w_up=bf16[8,32768,8192]/0,0,1 "
        "w_down=bf16[8,8192,16384]/0,0,1 out=bf16[500000,8192]",
    };
    expect_all(calls, COUNT_OF(calls), DCD_LIMIT, false);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sound_calls_are_accepted),
        cmocka_unit_test(refusals_name_their_cause),
        cmocka_unit_test(many_tokens_count_as_many_passes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
