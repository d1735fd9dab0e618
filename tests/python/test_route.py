"""route chooses as each family's router in transformers does."""

import importlib
import types

import pytest

import decoded

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

GROUPED = dict(groups=8, top_groups=4, scale=2.5)
BIASED = dict(scoring="sigmoid", group_score="top2", normalize=True)


@pytest.mark.parametrize(
    ("family", "name", "experts", "options"),
    [
        ("qwen3_next", "Qwen3NextTopKRouter", 512, dict(top_k=10, normalize=True)),
        ("qwen3_next", "Qwen3NextTopKRouter", 512, dict(top_k=10)),
        ("qwen3_5_moe", "Qwen3_5MoeTopKRouter", 256, dict(top_k=8, normalize=True)),
        ("deepseek_v2", "DeepseekV2TopkRouter", 64, dict(top_k=6, scale=1.5)),
        ("deepseek_v2", "DeepseekV2TopkRouter", 160, dict(top_k=6, **GROUPED)),
        ("deepseek_v3", "DeepseekV3TopkRouter", 256, dict(top_k=8, **GROUPED, **BIASED)),
        ("glm4_moe_lite", "Glm4MoeLiteTopkRouter", 64, dict(top_k=4, scale=1.8, **BIASED)),
    ],
)
def test_a_router_of_transformers(family, name, experts, options):
    config = types.SimpleNamespace(
        hidden_size=32,
        num_experts=experts,
        num_local_experts=experts,
        num_experts_per_tok=options["top_k"],
        norm_topk_prob=options.get("normalize", False),
        routed_scaling_factor=options.get("scale", 1),
        n_group=options.get("groups", 1),
        topk_group=options.get("top_groups", 1),
        topk_method="group_limited_greedy" if "groups" in options else "greedy",
    )
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    router = getattr(module, name)(config).requires_grad_(False)
    torch.manual_seed(1)
    router.weight.normal_(0, 0.3)
    bias = getattr(router, "e_score_correction_bias", None)
    if bias is not None:
        bias.normal_(-1, 0.2)  # keys below 0 must still beat the experts of other groups
    scores, wanted_weights, wanted_ids = router(torch.randn(200, 32))

    ids, weights = decoded.ops.route(scores=scores, bias=bias, **options)
    (ids, order), (wanted_ids, wanted_order) = ids.sort(), wanted_ids.sort()
    assert ids.tolist() == wanted_ids.tolist()
    torch.testing.assert_close(weights.gather(1, order), wanted_weights.gather(1, wanted_order))
