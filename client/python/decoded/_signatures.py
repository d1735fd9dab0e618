"""The ops' signatures, which a client, a step and decoded.ops share. docs/ops.md has the rest."""

import abc
from typing import Any, Literal, TypeAlias, cast

# PyTorch's, numpy's or any other with DLPack. Through a daemon also a decoded.Tensor or a
# published name.
Array: TypeAlias = Any
Dtype: TypeAlias = Any  # a name such as "bf16", or a library's dtype of that kind


class Caller(abc.ABC):
    @abc.abstractmethod
    def _call(self, op: str, outputs: tuple[str, ...], arguments: dict[str, Any]) -> list[Array]:
        """Gives the named outputs. The first of `arguments` says where new ones go."""

    def _run(self, op: str, arguments: dict[str, Any], **wanted: bool) -> Any:
        """Gives nothing, the one output that is wanted, or a tuple of them."""
        results = self._call(op, tuple([name for name in wanted if wanted[name]]), arguments)
        return tuple(results) if len(results) > 1 else results[0] if results else None


# Written by scripts/signatures.py from here on.
# fmt: off
class Ops(Caller):
    """An output that is left out is allocated. Either way it is returned."""

    def copy(
        self, *, src: Array, src_rows: Array | None = None, dst_rows: Array | None = None,
        dst: Array,
    ) -> None:
        """Copy or zero rows, such as state slots and cache pages."""
        self._run("copy", dict(
            src=src, src_rows=src_rows, dst_rows=dst_rows, dst=dst,
        ))

    def embed(
        self, *, table: Array, ids: Array, out: Array | None = None,
    ) -> Array:
        """Look up rows of a table, such as tokens' embeddings."""
        return self._run("embed", dict(
            table=table, ids=ids, out=out,
        ), out=True)

    def experts(
        self, *, x: Array, norm_weight: Array | None = None, expert_ids: Array | None = None,
        expert_weights: Array | None = None, w_up: Array, w_up_scale: Array | None = None,
        up_alpha: Array | float | None = None, w_down: Array, w_down_scale: Array | None = None,
        down_alpha: Array | float | None = None, residual: Array | None = None,
        out: Array | None = None, norm_eps: float = 1e-06, norm_offset: float = 0.0,
    ) -> Array:
        """The weighted sum of each token's SwiGLU experts."""
        return self._run("experts", dict(
            x=x, norm_weight=norm_weight, expert_ids=expert_ids, expert_weights=expert_weights,
            w_up=w_up, w_up_scale=w_up_scale, up_alpha=up_alpha, w_down=w_down,
            w_down_scale=w_down_scale, down_alpha=down_alpha, residual=residual, out=out,
            norm_eps=norm_eps, norm_offset=norm_offset,
        ), out=True)

    def fp8_gemv(
        self, *, x: Array, w: Array, alpha: Array | float | None = None, bias: Array | None = None,
        expert_ids: Array | None = None, out: Array | None = None, norm_weight: Array | None = None,
        residual: Array | None = None, w_scale: Array | None = None, out_dtype: Dtype | None = None,
        norm_eps: float = 1e-06, norm_offset: float = 0.0,
        activation: Literal["none", "swiglu"] = "none",
    ) -> Array:
        """Multiply tokens by e4m3 weights."""
        return self._run("fp8_gemv", dict(
            x=x, w=w, alpha=alpha, bias=bias, expert_ids=expert_ids, out=out,
            norm_weight=norm_weight, residual=residual, w_scale=w_scale, out_dtype=out_dtype,
            norm_eps=norm_eps, norm_offset=norm_offset, activation=activation,
        ), out=True)

    def gdn_conv(
        self, *, x: Array, state_indices: Array, cu_seqlens: Array,
        num_accepted_tokens: Array | None = None, weight: Array, bias: Array | None = None,
        conv_state: Array, out: Array | None = None, first_live_slot: int = 1,
    ) -> Array:
        """The causal convolution before gdn_decode."""
        return self._run("gdn_conv", dict(
            x=x, state_indices=state_indices, cu_seqlens=cu_seqlens,
            num_accepted_tokens=num_accepted_tokens, weight=weight, bias=bias,
            conv_state=conv_state, out=out, first_live_slot=first_live_slot,
        ), out=True)

    def gdn_decode(
        self, *, mixed_qkv: Array, state_indices: Array, cu_seqlens: Array,
        num_accepted_tokens: Array | None = None, a: Array, b: Array, a_log: Array, dt_bias: Array,
        state: Array, output_gate: Array, norm_weight: Array, out: Array | None = None,
        conv_weight: Array | None = None, conv_bias: Array | None = None,
        conv_state: Array | None = None, log: Array | None = None, first_live_slot: int = 1,
        scale: float = 0.08838834764831845, norm_eps: float = 1e-06,
        activation: Literal["silu", "sigmoid"] = "silu", log_batch: int = 0,
    ) -> Array:
        """The Gated DeltaNet step with its gated RMS norm."""
        return self._run("gdn_decode", dict(
            mixed_qkv=mixed_qkv, state_indices=state_indices, cu_seqlens=cu_seqlens,
            num_accepted_tokens=num_accepted_tokens, a=a, b=b, a_log=a_log, dt_bias=dt_bias,
            state=state, output_gate=output_gate, norm_weight=norm_weight, out=out,
            conv_weight=conv_weight, conv_bias=conv_bias, conv_state=conv_state, log=log,
            first_live_slot=first_live_slot, scale=scale, norm_eps=norm_eps, activation=activation,
            log_batch=log_batch,
        ), out=True)

    def gemv(
        self, *, x: Array, w: Array, alpha: Array | float | None = None, bias: Array | None = None,
        expert_ids: Array | None = None, out: Array | None = None, norm_weight: Array | None = None,
        residual: Array | None = None, out_dtype: Dtype | None = None, norm_eps: float = 1e-06,
        norm_offset: float = 0.0, activation: Literal["none", "swiglu"] = "none",
    ) -> Array:
        """Multiply tokens by 16-bit weights."""
        return self._run("gemv", dict(
            x=x, w=w, alpha=alpha, bias=bias, expert_ids=expert_ids, out=out,
            norm_weight=norm_weight, residual=residual, out_dtype=out_dtype, norm_eps=norm_eps,
            norm_offset=norm_offset, activation=activation,
        ), out=True)

    def gqa_append(
        self, *, q: Array, k: Array, v: Array, slots: Array, k_cache: Array, v_cache: Array,
        k_scale: Array | float | None = None, v_scale: Array | float | None = None,
        q_norm: Array | None = None, k_norm: Array | None = None, positions: Array | None = None,
        frequencies: Array | None = None, q_out: Array | None = None, norm_eps: float = 1e-06,
        norm_offset: float = 0.0, interleaved: bool = False, rope_scale: float = 1.0,
    ) -> Array:
        """Norm and turn q and k, and write k and v into their caches."""
        return self._run("gqa_append", dict(
            q=q, k=k, v=v, slots=slots, k_cache=k_cache, v_cache=v_cache, k_scale=k_scale,
            v_scale=v_scale, q_norm=q_norm, k_norm=k_norm, positions=positions,
            frequencies=frequencies, q_out=q_out, norm_eps=norm_eps, norm_offset=norm_offset,
            interleaved=interleaved, rope_scale=rope_scale,
        ), q_out=True)

    def gqa_decode(
        self, *, q: Array, k_cache: Array, v_cache: Array, k_scale: Array | float | None = None,
        v_scale: Array | float | None = None, block_table: Array, kv_lens: Array,
        qo_indptr: Array | None = None, output_gate: Array | None = None, out: Array | None = None,
        sm_scale: float | None = None,
    ) -> Array:
        """Grouped-query attention over paged caches."""
        return self._run("gqa_decode", dict(
            q=q, k_cache=k_cache, v_cache=v_cache, k_scale=k_scale, v_scale=v_scale,
            block_table=block_table, kv_lens=kv_lens, qo_indptr=qo_indptr, output_gate=output_gate,
            out=out, sm_scale=sm_scale,
        ), out=True)

    def mla_append(
        self, *, rows: Array, slots: Array, kv: Array, kv_scale: Array | float | None = None,
        norm_weight: Array | None = None, positions: Array | None = None,
        frequencies: Array | None = None, q_rope: Array | None = None, q_out: Array | None = None,
        norm_eps: float = 1e-06, interleaved: bool = False, rope_scale: float = 1.0,
        return_q_out: bool = False,
    ) -> Array:
        """Write rows into an MLA cache, in its format."""
        return self._run("mla_append", dict(
            rows=rows, slots=slots, kv=kv, kv_scale=kv_scale, norm_weight=norm_weight,
            positions=positions, frequencies=frequencies, q_rope=q_rope, q_out=q_out,
            norm_eps=norm_eps, interleaved=interleaved, rope_scale=rope_scale,
        ), q_out=return_q_out)

    def mla_decode(
        self, *, q: Array, q_scale: Array | float | None = None, kv: Array,
        kv_scale: Array | float | None = None, qo_indptr: Array | None = None,
        kv_indptr: Array | None = None, kv_indices: Array | None = None,
        kv_lens: Array | None = None, block_table: Array | None = None,
        topk_indices: Array | None = None, out: Array | None = None, lse: Array | None = None,
        sm_scale: float, logit_cap: float = 0.0, causal: bool = True, num_splits: int = 0,
        batch_invariant: bool = False, q_fp8: Literal["never", "always", "auto"] = "never",
        return_lse: bool = False,
    ) -> Array:
        """Multi-head latent attention over a paged cache."""
        return self._run("mla_decode", dict(
            q=q, q_scale=q_scale, kv=kv, kv_scale=kv_scale, qo_indptr=qo_indptr,
            kv_indptr=kv_indptr, kv_indices=kv_indices, kv_lens=kv_lens, block_table=block_table,
            topk_indices=topk_indices, out=out, lse=lse, sm_scale=sm_scale, logit_cap=logit_cap,
            causal=causal, num_splits=num_splits, batch_invariant=batch_invariant, q_fp8=q_fp8,
        ), out=True, lse=return_lse)

    def nvfp4_gemv(
        self, *, x: Array, w: Array, alpha: Array | float | None = None, bias: Array | None = None,
        expert_ids: Array | None = None, out: Array | None = None, norm_weight: Array | None = None,
        residual: Array | None = None, w_scale: Array | None = None, x_scale: Array | None = None,
        out_dtype: Dtype | None = None, norm_eps: float = 1e-06, norm_offset: float = 0.0,
        activation: Literal["none", "swiglu"] = "none",
        scale_layout: Literal["plain", "blocked"] = "plain",
    ) -> Array:
        """Multiply tokens by NVFP4 weights."""
        return self._run("nvfp4_gemv", dict(
            x=x, w=w, alpha=alpha, bias=bias, expert_ids=expert_ids, out=out,
            norm_weight=norm_weight, residual=residual, w_scale=w_scale, x_scale=x_scale,
            out_dtype=out_dtype, norm_eps=norm_eps, norm_offset=norm_offset, activation=activation,
            scale_layout=scale_layout,
        ), out=True)

    def quantize_fp8(
        self, *, x: Array, out: Array | None = None, scale: Array | None = None,
    ) -> tuple[Array, Array]:
        """Quantise a tensor to e4m3 with one scale."""
        return cast("tuple[Array, Array]", self._run("quantize_fp8", dict(
            x=x, out=out, scale=scale,
        ), out=True, scale=True))

    def random(
        self, *, out: Array, seed: int = 0, mean: float = 0.0, deviation: float = 1.0,
    ) -> None:
        """Fill a tensor with normal values from a seed."""
        self._run("random", dict(
            out=out, seed=seed, mean=mean, deviation=deviation,
        ))

    def rms_norm(
        self, *, x: Array, weight: Array, residual: Array | None = None, out: Array | None = None,
        eps: float = 1e-06, offset: float = 0.0,
    ) -> Array:
        """The RMS norm of each row, with an optional residual."""
        return self._run("rms_norm", dict(
            x=x, weight=weight, residual=residual, out=out, eps=eps, offset=offset,
        ), out=True)

    def rope(
        self, *, x: Array, positions: Array, frequencies: Array, interleaved: bool = False,
        scale: float = 1.0,
    ) -> None:
        """Rotary position embedding, in place."""
        self._run("rope", dict(
            x=x, positions=positions, frequencies=frequencies, interleaved=interleaved, scale=scale,
        ))

    def route(
        self, *, scores: Array, bias: Array | None = None, live: Array | None = None,
        expert_ids: Array | None = None, expert_weights: Array | None = None, top_k: int,
        scoring: Literal["softmax", "sigmoid"] = "softmax", groups: int = 1, top_groups: int = 1,
        group_score: Literal["max", "top2"] = "max", normalize: bool = False, scale: float = 1.0,
        shared: int = 0, shared_gate: bool = False,
    ) -> tuple[Array, Array]:
        """Choose each token's experts from its router scores."""
        return cast("tuple[Array, Array]", self._run("route", dict(
            scores=scores, bias=bias, live=live, expert_ids=expert_ids,
            expert_weights=expert_weights, top_k=top_k, scoring=scoring, groups=groups,
            top_groups=top_groups, group_score=group_score, normalize=normalize, scale=scale,
            shared=shared, shared_gate=shared_gate,
        ), expert_ids=True, expert_weights=True))

    def sample(
        self, *, logits: Array, slots: Array, positions: Array, given: Array | None = None,
        settings: Array | None = None, seeds: Array | None = None, counts: Array | None = None,
        bias: Array | None = None, mask: Array | None = None, last_tokens: Array | None = None,
        tokens: Array | None = None, logprobs: Array | None = None, top_tokens: Array | None = None,
        top_logprobs: Array | None = None, strict: bool = True, return_logprobs: bool = False,
        return_top_tokens: bool = False, return_top_logprobs: bool = False,
    ) -> Array:
        """Draw tokens from logits."""
        return self._run("sample", dict(
            logits=logits, slots=slots, positions=positions, given=given, settings=settings,
            seeds=seeds, counts=counts, bias=bias, mask=mask, last_tokens=last_tokens,
            tokens=tokens, logprobs=logprobs, top_tokens=top_tokens, top_logprobs=top_logprobs,
            strict=strict,
        ),
            tokens=True, logprobs=return_logprobs, top_tokens=return_top_tokens,
            top_logprobs=return_top_logprobs,
        )

    def swiglu(
        self, *, gate: Array, up: Array, out: Array | None = None,
    ) -> Array:
        """Silu(gate) * up."""
        return self._run("swiglu", dict(
            gate=gate, up=up, out=out,
        ), out=True)
