"""The time from adding a checkpoint to its first token. See docs/model-benchmarks.md.

Usage: model_add.py FOLDER [LAYERS]

If FOLDER does not exist, it first gets random weights with the sizes, formats and tensor names of
qwen3.6-35b-a3b-nvfp4, which needs PyTorch and transformers. Its 40 layers make 20 GB.
"""

import functools
import itertools
import json
import re
import sys
import time
from pathlib import Path

import decoded

sys.path.append(str(Path(__file__).resolve().parents[1] / "models"))


def write_checkpoint(folder, layers):
    """A shard for each layer. Matrices of one shape and format are copies of one."""
    from exports import by_expert, format_of, save_file, torch, transformers
    from test_real_widths import MODELS

    @functools.cache
    def draw(shape, formatted):
        weight = torch.randn(shape, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)
        return formatted(weight)[0] if formatted else weight

    def stored(name, tensor):
        layer, formatted = name.removesuffix(".weight"), format_of(name, tensor, formats)
        drawn = draw(tensor.shape, formatted)
        return {f"{layer}.{k}": v for k, v in drawn.items()} if formatted else {name: drawn}

    family, settings, formats = MODELS["qwen3.6-35b-a3b-nvfp4"]
    settings = settings | dict(num_hidden_layers=layers, layer_types=None)
    config = transformers.AutoConfig.for_model(family, **settings)
    config.save_pretrained(folder)
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    shards = itertools.groupby(by_expert(state), lambda each: re.findall(r"layers\.\d+", each[0]))
    files = {}
    for number, (_, tensors) in enumerate(shards):
        shard = {k: v.clone() for each in tensors for k, v in stored(*each).items()}
        file = f"model-{number:05}.safetensors"
        save_file(shard, folder / file)
        files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def read_all(paths):
    buffer, start = bytearray(16 << 20), time.perf_counter()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


def main(folder, layers=40):
    folder = Path(folder)
    if not folder.exists():
        write_checkpoint(folder, int(layers))
    paths = list(folder.glob("*.safetensors"))
    read_all(paths)  # into the page cache
    row = {"bytes": sum(path.stat().st_size for path in paths), "read_s": read_all(paths)}
    with decoded.Daemon() as daemon, decoded.connect(daemon.url) as client:
        start = time.perf_counter()
        model = client.add_model(folder)
        row["add_s"] = time.perf_counter() - start
        with model.sequence() as sequence:
            next(sequence.generate(list(range(16)), max_tokens=1, stop_tokens=[]))
        row["first_token_s"] = time.perf_counter() - start
        print(json.dumps({"device": client.info("device.name")} | row))


if __name__ == "__main__":
    main(*sys.argv[1:])
