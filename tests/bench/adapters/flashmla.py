"""FlashMLA as vLLM builds it. Needs `pip install vllm`.

For an fp8 cache it needs pages of 64 tokens and an fp8 q. Making those is not timed.
"""

import torch
from torch_rows import is_plain_mla, tensors, with_own_outputs
from vllm.v1.attention.ops import flashmla

NAME = "FlashMLA"
ERROR_LIMIT = 8e-2  # an fp8 q alone costs about 3e-2
LATENT, PAGE, SCALE = 512, 64, 1 / 24


def on_bf16(row):
    sets = tensors(row, "q", "kv", "block_table", "kv_lens")
    plan, _ = flashmla.get_mla_metadata()

    def call(i):
        q, kv, table, lengths = sets[i]
        return flashmla.flash_mla_with_kvcache(
            q[:, None], kv[:, :, None], table, lengths, LATENT, plan, softmax_scale=SCALE
        )[0]

    return call


def on_fp8(row):
    sets = []
    for q, kv, indices, kv_scale in tensors(row, "q", "kv", "kv_indices", "kv_scale"):
        batch, heads, columns = q.shape
        pages = kv.view(torch.uint8)[indices].view(kv.dtype).view(-1, PAGE, 1, columns)
        sets.append((q[:, None].to(kv.dtype), pages, kv_scale))
    table = torch.arange(len(pages), device="cuda", dtype=torch.int32).view(batch, -1)
    lengths = torch.full_like(table[:, 0], table.shape[1] * PAGE).contiguous()
    plan = flashmla.get_mla_metadata_dense_fp8(lengths, heads, 1)
    one = torch.ones(1, device="cuda")

    def call(i):
        q, pages, kv_scale = sets[i]
        return flashmla.flash_mla_with_kvcache_fp8(
            q, pages, table, lengths, LATENT, *plan, SCALE, descale_q=one, descale_k=kv_scale
        )[0]

    return call


def kernels(row):
    for cache, prepare in (("bf16", on_bf16), ("fp8", on_fp8)):
        if is_plain_mla(row, cache):
            yield with_own_outputs(prepare(row), [out for (out,) in tensors(row, "out")])
