"""decoded/models.h through ctypes."""

import ctypes
from ctypes import POINTER, Structure, c_char, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t
from ctypes import c_uint64 as u64
from ctypes import c_void_p as pointer

from ._native import Layout, Tensor, load

MAX_STOP_TOKENS, MAX_TOP_LOGPROBS = 64, 20


class Sampling(Structure):
    _fields_ = [
        ("temperature", c_float),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("min_p", c_float),
        ("presence_penalty", c_float),
        ("frequency_penalty", c_float),
        ("repetition_penalty", c_float),
    ]


class Spec(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("name", c_char * 256),
        ("family", c_char * 64),
        ("source", c_char * 1024),
        ("vocabulary", c_int32),
        ("context", c_int32),
        ("page_tokens", c_int32),
        ("end_token_count", c_int32),
        ("end_tokens", c_int32 * MAX_STOP_TOKENS),
        ("sampling", Sampling),
        ("pool_tokens", c_int64),
        ("pool_sequences", c_int32),
        ("weight_bytes", u64),
    ]


class Entry(Structure):
    _fields_ = [
        ("spec", POINTER(Spec)),
        ("weight_bytes", u64),
        ("pool_bytes", u64),
        ("uid", c_int64),
        ("recurrent", c_int32),
    ]


class Generation(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("prompt", pointer),
        ("prompt_count", c_size_t),
        ("max_tokens", c_int32),
        ("sampling", Sampling),
        ("seeded", c_int32),
        ("seed", u64),
        ("stop_tokens", pointer),
        ("stop_count", c_size_t),
        ("bias_tokens", pointer),
        ("biases", pointer),
        ("bias_count", c_size_t),
        ("mask", pointer),
        ("mask_each", c_int32),
        ("logprobs", c_int32),
        ("top_logprobs", c_int32),
        ("prompt_logprobs", c_int32),
        ("prompt_only", c_int32),
    ]


class Token(Structure):
    _fields_ = [
        ("id", c_int32),
        ("end", c_int),
        ("logprob", c_float),
        ("top_count", c_int32),
        ("top_ids", c_int32 * MAX_TOP_LOGPROBS),
        ("top_logprobs", c_float * MAX_TOP_LOGPROBS),
    ]


class Argument(Structure):
    _fields_ = [
        ("name", c_char_p),
        ("tensor", POINTER(Tensor)),
        ("text", c_char_p),
        ("number", ctypes.c_double),
    ]


Visitor = ctypes.CFUNCTYPE(c_int, POINTER(Entry), pointer)

lib = load(
    "libdecoded.so.0",
    fallible={
        "model_list": [pointer, c_char_p, Visitor, pointer],
        "model_remove": [pointer, c_char_p],
        "sequence_open": [pointer, c_char_p, POINTER(pointer)],
        "sequence_fork": [pointer, c_size_t, POINTER(pointer)],
        "truncate": [pointer, c_size_t],
        "feed_logits": [pointer, pointer, c_size_t, c_size_t, pointer],
        "generate": [pointer, POINTER(Generation)],
        "next": [pointer, c_int, POINTER(Token)],
        "allow": [pointer, pointer],
        "cancel": [pointer],
        "wait_sequences": [pointer, c_int, POINTER(u64), c_size_t, POINTER(c_size_t)],
        "model_builder_error": [pointer],
        "model_publish": [pointer, Tensor],
    },
    others={
        "sequence_close": [None, pointer],
        "sequence_tokens": [POINTER(c_int32), pointer, POINTER(c_size_t)],
        "sequence_id": [u64, pointer],
        "sequence_vocabulary": [c_int32, pointer],
        "sequence_context": [c_int32, pointer],
        "model_builder_new": [pointer, pointer, POINTER(Spec)],
        "model_builder_free": [None, pointer],
        "model_constant": [Tensor, pointer, Layout, pointer],
        "model_temporary": [Tensor, pointer, Layout],
        "model_pool": [Tensor, pointer, Layout],
        "model_input": [Tensor, pointer, c_int],
        "model_call": [None, pointer, c_char_p, POINTER(Argument), c_size_t],
        "slice": [Tensor, Tensor, c_int, c_int64, c_int64],
        "select": [Tensor, Tensor, c_int, c_int64],
        "split": [Tensor, Tensor, c_int, c_int64],
        "join": [Tensor, Tensor, c_int],
        "swap": [Tensor, Tensor, c_int, c_int],
    },
)
