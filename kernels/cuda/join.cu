// Neighbouring calls of a program that run faster when they are launched together.
#include "kernels/cuda/gemv/products.cuh"

dcd_code vendor_join(const planned_call *calls, int count, int *joined, dcd_error *error) {
    if (count < 2 || calls[1].checked.empty) return DCD_OK;
    const op_id first = calls[0].checked.op, second = calls[1].checked.op;
    if (op_is_gemv(first) && op_is_gemv(second)) return gemv::join_products(calls, joined, error);
    if (first == OP_ROUTE && second == OP_EXPERTS) return gemv::join_experts(calls, joined, error);
    return DCD_OK;
}
