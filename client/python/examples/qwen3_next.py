"""Decodes with transformers' Qwen3-Next Gated DeltaNet through the daemon, after its own prefill.

The whole layer is one step, in the order of PyTorch's stream: see linear_attention.py.
"""

import argparse
import os
from typing import Any

import linear_attention
import torch
import trial
from transformers import DynamicCache, Qwen3NextConfig
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

import decoded


def build(given: argparse.Namespace, layer: int) -> Any:
    config = Qwen3NextConfig()
    if given.checkpoint:
        config = Qwen3NextConfig.from_pretrained(given.checkpoint)
    elif given.small:
        config = Qwen3NextConfig(hidden_size=256, linear_num_key_heads=2, linear_num_value_heads=4)
    module = trial.build(Qwen3NextGatedDeltaNet, config, layer, given.checkpoint, "linear_attn")
    module.config = config
    return module


class Original:
    def __init__(self, module: Any, prompt: torch.Tensor) -> None:
        self.module, self.cache = module, DynamicCache(config=module.config)
        self(prompt)

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.module(hidden, self.cache)

    def states(self) -> tuple[torch.Tensor, torch.Tensor]:
        cached = self.cache.layers[self.module.layer_idx]
        return cached.recurrent_states[0], cached.conv_states[0]


class Served:
    def __init__(self, client: decoded.Client, prefilled: Original) -> None:
        layer, (state, conv_state) = f"example.{os.getpid()}", prefilled.states()
        self.x, self.out = conv_state.new_empty(2, len(state), prefilled.module.hidden_size)
        names = linear_attention.publish(client, layer, prefilled.module.state_dict())
        try:
            self.step = linear_attention.record(client, layer, self.x, self.out, state, conv_state)
        finally:
            client.remove(*names)  # the step keeps the weights

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        self.x.copy_(hidden[:, 0])
        self.step.enqueue()
        return self.out[:, None]


def main() -> None:
    given = trial.parser(__doc__).parse_args()
    module = build(given, 0)
    title = f"Qwen3-Next Gated DeltaNet of {module.num_v_heads} value heads"
    trial.compare(title, given, module, Original, Served)


if __name__ == "__main__":
    main()
