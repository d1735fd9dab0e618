"""vLLM's default for MLA on Hopper, with several split counts. Needs `pip install vllm`."""

from functools import partial

import torch
from torch_rows import is_plain_mla, tensors
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

NAME = "FlashAttention-3"
ERROR_LIMIT = 2e-2
LATENT, ROPE, PAGE = 512, 64, 64


def kernels(row):
    if not is_plain_mla(row, "bf16"):
        return
    sets = tensors(row, "q", "kv", "block_table", "kv_lens", "out")
    q, _, table, lengths, _ = sets[0]
    batch, heads, _ = q.shape
    length = table.shape[1] * PAGE
    starts = torch.arange(batch + 1, device="cuda", dtype=torch.int32)

    def launch(i, **plan):
        q, kv, table, lengths, out = sets[i]
        flash_attn_varlen_func(
            q=q[..., LATENT:],
            q_v=q[..., :LATENT],
            k=kv[:, :, None, LATENT:],
            v=kv[:, :, None, :LATENT],
            out=out,
            max_seqlen_q=1,
            max_seqlen_k=length,
            seqused_k=lengths,
            block_table=table,
            softmax_scale=1 / 24,
            fa_version=3,
            **plan,
        )

    for splits in (0, 1, 4, 32):
        common = {"cu_seqlens_q": starts, "causal": True, "num_splits": splits}
        plan = get_scheduler_metadata(
            batch, 1, length, heads, 1, ROPE, lengths, headdim_v=LATENT, page_size=PAGE, **common
        )
        yield partial(launch, scheduler_metadata=plan, **common)
