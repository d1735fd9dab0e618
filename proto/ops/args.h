/* What a back end is given once op_check has accepted a call: the shape and the args of any op. */
#ifndef DECODED_PROTO_OPS_ARGS_H
#define DECODED_PROTO_OPS_ARGS_H

#include "proto/ops/embed.h"
#include "proto/ops/experts.h"
#include "proto/ops/gdn.h"
#include "proto/ops/gemv.h"
#include "proto/ops/gqa.h"
#include "proto/ops/mla.h"
#include "proto/ops/rms_norm.h"
#include "proto/ops/route.h"
#include "proto/ops/runs.h"
#include "proto/ops/sample.h"
#include "proto/ops/swiglu.h"

typedef union op_shape {
#define OP(constant, name, family, help) family##_shape name;
#include "proto/ops/list.def"
#undef OP
} op_shape;

typedef union op_args {
#define OP(constant, name, family, help) family##_args name;
#include "proto/ops/list.def"
#undef OP
} op_args;

#endif
