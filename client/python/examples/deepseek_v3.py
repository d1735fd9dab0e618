"""Decodes with transformers' DeepSeek-V3 attention through the daemon, after its own prefill.

The projections and RoPE stay in PyTorch. The cache is an ordinary tensor, and one step appends to
it and attends over it, in the order of PyTorch's stream.
"""

from typing import Any

import torch
import trial
from transformers import DeepseekV3Config, DynamicCache
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as modeling

import decoded

PAGE, LATENT, ROW = 64, 512, 576


class Original:
    def __init__(self, module: Any, prompt: torch.Tensor) -> None:
        self.module, self.cache = module, DynamicCache()
        self.rotary = modeling.DeepseekV3RotaryEmbedding(module.config).to(prompt.device)
        self(prompt)

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        start = self.cache.get_seq_length()
        positions = torch.arange(start, start + hidden.shape[1], device=hidden.device)[None]
        return self.module(hidden, self.rotary(hidden, positions), None, self.cache)[0]


class Served:
    def __init__(self, client: decoded.Client, prefilled: Original, room: int) -> None:
        module = self.module = prefilled.module
        self.rotary = prefilled.rotary
        self.to_latent, self.to_values = decoded.hf.absorb_kv_b(
            module.kv_b_proj.weight, module.num_heads, module.qk_nope_head_dim
        )
        cached = prefilled.cache.layers[0]
        rows = decoded.hf.latent_rows(cached.keys, cached.values)
        batch, length, _ = rows.shape
        pages = -(-(length + room) // PAGE)
        kv = rows.new_empty(batch, pages * PAGE, ROW)
        kv[:, :length] = rows
        kv = kv.view(-1, PAGE, ROW)
        table = torch.arange(len(kv), dtype=torch.int32, device=kv.device).view(batch, pages)

        self.q, self.row = rows.new_empty(batch, module.num_heads, ROW), rows.new_empty(batch, ROW)
        self.indices = torch.stack([table[:, 0] * PAGE, table.new_ones(batch)]) + length
        slots, self.lengths = self.indices
        with client.record() as self.step:
            self.step.mla_append(rows=self.row, slots=slots, kv=kv)
            self.out = self.step.mla_decode(
                q=self.q, kv=kv, block_table=table, kv_lens=self.lengths, sm_scale=module.scaling
            )

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        module, batch = self.module, len(hidden)
        q = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(hidden)))
        q = q.view(batch, module.num_heads, 1, -1)
        q_plain, q_rope = q.split([module.qk_nope_head_dim, ROW - LATENT], -1)
        latent, k_rope = module.kv_a_proj_with_mqa(hidden).split([LATENT, ROW - LATENT], -1)
        rotate = modeling.apply_rotary_pos_emb
        if module.config.rope_interleave:
            rotate = modeling.apply_rotary_pos_emb_interleave
        angles = self.rotary(hidden, self.lengths[:, None] - 1)
        q_rope, k_rope = rotate(q_rope, k_rope[:, None], *angles)

        q_latent = torch.bmm(q_plain[:, :, 0].transpose(0, 1), self.to_latent).transpose(0, 1)
        torch.cat([q_latent, q_rope[:, :, 0]], -1, out=self.q)
        torch.cat([module.kv_a_layernorm(latent)[:, 0], k_rope[:, 0, 0]], -1, out=self.row)
        self.step.enqueue()
        self.indices += 1

        values = torch.bmm(self.out.transpose(0, 1), self.to_values).transpose(0, 1)
        return module.o_proj(values.reshape(batch, 1, -1))


def main() -> None:
    given = trial.parser(__doc__).parse_args()
    config = DeepseekV3Config()
    if given.checkpoint:
        config = DeepseekV3Config.from_pretrained(given.checkpoint)
    elif given.small:
        heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
        config = DeepseekV3Config(hidden_size=256, q_lora_rank=128, **heads)
    config._attn_implementation = "sdpa"
    module = trial.build(modeling.DeepseekV3Attention, config, 0, given.checkpoint, "self_attn")
    trial.compare(
        f"DeepSeek-V3 attention of {module.num_heads} heads",
        given,
        module,
        Original,
        lambda client, prefilled: Served(client, prefilled, given.tokens),
    )


if __name__ == "__main__":
    main()
