"""Random models of transformers', saved as it and the quantisers save them."""

import copy
import json
import re

import pytest
from measure import errors

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")
save_file = pytest.importorskip("safetensors.torch").save_file

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


@torch.no_grad()
def make(model_type, settings, dtype=torch.bfloat16):
    """In float32, with values that `dtype` holds. Norms and biases are far from neutral, so that
    one that is left out shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    )
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            adds_one = model_type.startswith("qwen") and "linear_attn" not in name
            tensor.uniform_(0.4, 1.6).sub_(int(adds_one))
        elif name.endswith("A_log"):
            tensor.uniform_(-1, 2)
        elif name.endswith("dt_bias"):  # slow decays, so that the state matters
            tensor.uniform_(-5, -1)
        elif name.endswith("bias"):
            tensor.normal_(0, 0.2 if "correction" in name else 0.5)
        else:
            tensor.normal_(0, 1 if "embed" in name else tensor.shape[-1] ** -0.5)
        tensor.copy_(tensor.to(dtype))
    return model.eval()


@torch.no_grad()
def reference(model, tokens, last=0):
    """The float32 logits (of so many `last` tokens), and the errors of transformers' own in bf16.
    It leaves the model in bf16."""

    def run():
        given = torch.tensor([tokens], device=model.device)
        return model(given, logits_to_keep=last, use_cache=False).logits[0].float().cpu().numpy()

    exact = run()
    for parameter in model.parameters():  # not the buffers, which from_pretrained keeps in f32
        parameter.data = parameter.data.bfloat16()
    return exact, errors(run(), exact)


# ---- Formats. Each draws a layer like `weight`, and gives its tensors and their meaning ----


def nvfp4(weight, names):
    rows, columns = weight.shape
    packed = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    scales = (40 + 200 * torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn)
    alpha = weight.std() / 400 * (0.5 + torch.rand(()))
    codes = torch.stack([packed & 15, packed >> 4], -1).reshape(rows, -1).int()
    values = torch.tensor(E2M1)[codes] * scales.float().repeat_interleave(16, 1) * alpha
    return names(packed, scales, alpha), values


def modelopt_nvfp4(weight):
    def names(packed, scales, alpha):
        tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": alpha}
        return tensors | {"input_scale": torch.ones(())}

    return nvfp4(weight, names)


def packed_nvfp4(weight):
    def names(packed, scales, alpha):
        return {
            "weight_packed": packed,
            "weight_scale": scales,
            "weight_global_scale": 1 / alpha[None],
        }

    return nvfp4(weight, names)


def fp8(height, width, name="weight_scale"):
    """With a scale for each `height` by `width`, where None is the whole extent."""

    def draw(weight):
        rows, columns = weight.shape
        down, across = height or rows, width or columns
        grid = 0.5 + torch.rand(-(-rows // down), -(-columns // across))
        grid = (grid * weight.std() / 80).to(torch.bfloat16 if height == 1 else torch.float32)
        codes = (80 * torch.randn(rows, columns)).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = grid.float().repeat_interleave(down, 0).repeat_interleave(across, 1)
        tensors = {"weight": codes, name: grid if height else grid.reshape(())}
        return tensors, codes.float() * scales[:rows, :columns]

    return draw


fp8_tensor, fp8_rows, fp8_blocks = fp8(None, None), fp8(1, None), fp8(128, 128, "weight_scale_inv")


def by_expert(tensors):
    """Each expert's matrices under their own names, as views."""
    for name, tensor in tensors.items():
        if not re.search(r"experts\.(gate_up|down)_proj$", name):
            yield name, tensor
            continue
        start, _, end = name.rpartition(".")
        kinds = ["gate_proj", "up_proj"] if end == "gate_up_proj" else [end]
        for n, expert in enumerate(tensor):
            for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                yield f"{start}.{n}.{kind}.weight", part


def format_of(name, tensor, formats):
    """`formats` gives the layers that each pattern finds a format, the first that fits."""
    layer = name.removesuffix(".weight")
    fitting = (draw for pattern, draw in formats.items() if re.search(pattern, layer))
    return next(fitting, None) if tensor.ndim == 2 else None


@torch.no_grad()
def save(model, folder, formats=None, fused=False, rename=str):
    """The model gets the weights that the checkpoint means."""
    state, saved = model.state_dict(), {}
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    for name, tensor in state.items() if fused else by_expert(state):
        if draw := format_of(name, tensor, formats or {}):
            parts, values = draw(tensor)
            tensor.copy_(values)
            layer = name.removesuffix(".weight")
            saved |= {f"{layer}.{part}": value for part, value in parts.items()}
        else:
            saved[name] = tensor.to(torch.float32 if "correction" in name else torch.bfloat16)
    model.config.save_pretrained(folder)
    saved = {rename(name): tensor.cpu().contiguous() for name, tensor in saved.items()}
    save_file(saved, folder / "model.safetensors")
    return folder


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
