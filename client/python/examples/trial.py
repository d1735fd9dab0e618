"""What the examples share: flags, weights, and the comparison with the unmodified module."""

import argparse
import contextlib
import copy
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch

import decoded

# The module itself rounds to bf16 after every op, which alone costs about half of this.
ERROR_LIMIT = 2e-2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_FP8_BLOCK = 128

Decoder = Callable[[torch.Tensor], torch.Tensor]  # one token of each request, [B, 1, hidden]


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--url", help="a running daemon; default a private one")
    made.add_argument("--checkpoint", type=Path, help="a model's folder; default random weights")
    made.add_argument("--small", action="store_true", help="small random layers, for a CPU")
    made.add_argument("--batch", type=int, default=4, help="requests; default 4")
    made.add_argument("--prompt", type=int, default=1024, help="tokens to prefill; default 1024")
    made.add_argument("--tokens", type=int, default=64, help="tokens to decode; default 64")
    return made


@contextlib.contextmanager
def daemon_url(given: argparse.Namespace) -> Iterator[str]:
    if given.url:
        yield given.url
    else:
        with decoded.Daemon() as daemon:
            yield daemon.url


def _read_weights(folder: Path, prefix: str) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(path, "pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
            names = [name for name in file.keys() if name.startswith(prefix)]
            found |= {name.removeprefix(prefix): file.get_tensor(name) for name in names}
    if not found:
        sys.exit(f"{folder} has no tensors named {prefix}*")
    for name in [name for name in found if name.endswith("_scale_inv")]:  # DeepSeek's fp8
        scales = found.pop(name).repeat_interleave(_FP8_BLOCK, 0).repeat_interleave(_FP8_BLOCK, 1)
        weight = found[name.removesuffix("_scale_inv")].float()
        found[name.removesuffix("_scale_inv")] = weight * scales[: len(weight), : weight.shape[1]]
    for layer in [name.rpartition(".")[0] for name in found if name.endswith(".weight_scale")]:
        parts = decoded.nvfp4.from_checkpoint(found, layer)
        found = {k: v for k, v in found.items() if not k.startswith((f"{layer}.w", f"{layer}.in"))}
        matrix = decoded.nvfp4.dequantize(parts["w"], parts["w_scale"], parts["alpha"])
        found[f"{layer}.weight"] = matrix
    return found


def build(kind: Any, config: Any, layer: int, folder: Path | None, part: str) -> Any:
    """The module in bf16, with the checkpoint's weights or with seeded random ones."""
    torch.set_grad_enabled(False)
    torch.manual_seed(layer)
    # cuDNN's attention would plan anew for each length, which is unfair to the original.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device(DEVICE):
        module = kind(config, layer).eval()
    if folder:
        module.load_state_dict(_read_weights(folder, f"model.layers.{layer}.{part}."))
        return module.bfloat16()
    for name, weight in module.named_parameters():
        if weight.ndim == 2:
            weight.normal_(0, weight.shape[1] ** -0.5)
        elif "norm" in name:
            weight.uniform_(0.5, 1.5)
        elif name == "dt_bias":  # slow decays, so that the state matters
            weight.uniform_(-7, -2)
    return module.bfloat16()


def hidden_states(batch: int, tokens: int, size: int) -> torch.Tensor:
    return torch.randn(batch, tokens, size, device=DEVICE).bfloat16()


def decode(decoder: Decoder, tokens: torch.Tensor) -> tuple[torch.Tensor, float]:
    """All outputs, and the median microseconds of a token, which is awaited before the next."""
    outputs, times = [], []
    for token in tokens.split(1, 1):
        start = time.perf_counter()
        output = decoder(token)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        outputs.append(output.clone())
    return torch.cat(outputs, 1), statistics.median(times) * 1e6


def worst_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest relative L2 error of any token of any request."""
    errors = (got.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return float(errors.max())


def describe(title: str, given: argparse.Namespace, client: decoded.Client) -> None:
    weights = f"weights from {given.checkpoint}" if given.checkpoint else "seeded random weights"
    print(f"{title} with {weights}, and a daemon on {client.info('device.name')}")
    print(f"{given.batch} requests, {given.prompt} tokens prefilled and {given.tokens} decoded\n")


def compare(
    title: str,
    given: argparse.Namespace,
    module: Any,
    original: Callable[[Any, torch.Tensor], Any],
    served: Callable[[decoded.Client, Any], Decoder],
) -> None:
    """`original(module, prompt)` prefills and is a Decoder; `served` goes on from its cache."""
    prompt = hidden_states(given.batch, given.prompt, module.hidden_size)
    tokens = hidden_states(given.batch, given.tokens, module.hidden_size)
    exact, _ = decode(original(copy.deepcopy(module).float(), prompt.float()), tokens.float())
    theirs = original(module, prompt)
    with daemon_url(given) as url, decoded.connect(url) as client:
        describe(title, given, client)
        got, our_us = decode(served(client, theirs), tokens)
        client.synchronize()
    expected, their_us = decode(theirs, tokens)

    error = worst_error(got, expected)
    print(f"{'':14}{'us a token':>12}{'error to float32':>19}{'to the original':>18}")
    print(f"{'transformers':14}{their_us:12.0f}{worst_error(expected, exact):19.1e}")
    print(f"{'decoded':14}{our_us:12.0f}{worst_error(got, exact):19.1e}{error:18.1e}")
    if not (error <= ERROR_LIMIT or worst_error(got, exact) <= worst_error(expected, exact)):
        sys.exit(f"WRONG: the limit is {ERROR_LIMIT:.0e}")
