/* Calls as text, for the tests of op_check. A case is a sound call with a few words added, in this
 * notation:
 *
 *     q=bf16[4,16,576]         a dense tensor, in memory of its own
 *     q=bf16[4,16,576]/9,0,1   with these strides
 *     q@+2, out@q+32           moved by 2 bytes; at 32 bytes into q
 *     -lse                     taken out
 *     causal:false             an option
 *
 * A refusal gives the start of the message, which is the name of the tensor at fault. */
#ifndef DECODED_TESTS_CALL_TEXT_H
#define DECODED_TESTS_CALL_TEXT_H

#include "proto/ops/ops.h"

dcd_code parse_call(const char *text, op_call *call, dcd_error *error);
dcd_code check_text(const char *text, op_checked *checked, dcd_error *error);
void expect_all(const char *const *texts, size_t count, dcd_code code, bool empty);
void expect_refusals(const char *const (*cases)[2], size_t count);

#endif
