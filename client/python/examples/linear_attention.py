"""A whole Qwen3-Next linear-attention layer as one step, on published weights. Needs no PyTorch."""

from typing import Any

import numpy as np

import decoded

HEAD = 128


def publish(client: decoded.Client, layer: str, state_dict: dict[str, Any]) -> list[str]:
    """Gives the names that it published."""
    weights = {f"{layer}.{k}": v for k, v in decoded.hf.gated_delta_net(state_dict).items()}
    client.publish(weights)
    return list(weights)


def record(
    client: decoded.Client, layer: str, x: Any, out: Any, state: Any, conv_state: Any
) -> decoded.Step:
    """A step from `x` to `out`, both [B, hidden], which starts from Hugging Face's two states."""
    batch, heads, channels = state.shape[0], state.shape[1], conv_state.shape[1]
    slots = np.arange(batch + 1, dtype=np.int32)
    requests: dict[str, Any] = {
        "state_indices": client.tensor(slots[:-1, None]),
        "cu_seqlens": client.tensor(slots),
        "num_accepted_tokens": client.tensor(np.ones(batch, np.int32)),
        "first_live_slot": 0,
    }
    gates_end = channels + heads * HEAD
    width = gates_end + 2 * heads
    projected = client.empty((batch, -(-width // 8) * 8), "bf16")[:, :width]  # rows of 16 bytes
    mixed_qkv = projected[:, :channels]

    with client.record() as step:
        if isinstance(x, np.ndarray):  # every block of a GEMV reads x, and should not do so by PCIe
            host_x, x = x, client.empty(x.shape, "bf16")
            step.copy(src=host_x, dst=x)
        step.gemv(x=x, w=f"{layer}.in_proj", out=projected)
        step.gdn_conv(
            x=mixed_qkv,
            out=mixed_qkv,
            weight=f"{layer}.conv",
            conv_state=client.tensor(decoded.hf.conv_state(conv_state)),
            **requests,
        )
        normed = step.gdn_decode(
            mixed_qkv=mixed_qkv,
            output_gate=projected[:, channels:gates_end].view(batch, heads, HEAD),
            b=projected[:, gates_end : gates_end + heads],
            a=projected[:, gates_end + heads :],
            a_log=f"{layer}.a_log",
            dt_bias=f"{layer}.dt_bias",
            norm_weight=f"{layer}.norm_weight",
            state=client.tensor(decoded.hf.recurrent_state(state)),
            **requests,
        )
        step.gemv(x=normed.view(batch, -1), w=f"{layer}.out_proj", out=out)
    return step
