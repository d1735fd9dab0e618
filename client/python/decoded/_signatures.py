"""The ops' signatures, which a client, a step and decoded.ops share. docs/ops.md has the rest."""

import abc
from typing import Any, Literal, TypeAlias

# PyTorch's, numpy's or any other with DLPack. Through a daemon also a decoded.Tensor or a
# published name.
Array: TypeAlias = Any
OutDtype: TypeAlias = Any  # "f16", "bf16" or "f32", or a library's dtype of that kind


class Ops(abc.ABC):
    """An output that is left out is allocated. Either way it is returned."""

    @abc.abstractmethod
    def _call(self, op: str, outputs: tuple[str, ...], arguments: dict[str, Any]) -> list[Array]:
        """Gives the named outputs. The first of `arguments` says where new ones go."""

    def mla_decode(
        self,
        *,
        q: Array,
        kv: Array,
        q_scale: Array | float | None = None,
        kv_scale: Array | float | None = None,
        qo_indptr: Array | None = None,
        kv_indptr: Array | None = None,
        kv_indices: Array | None = None,
        kv_lens: Array | None = None,
        block_table: Array | None = None,
        topk_indices: Array | None = None,
        out: Array | None = None,
        lse: Array | None = None,
        sm_scale: float,
        logit_cap: float = 0.0,
        causal: bool = True,
        num_splits: int = 0,
        batch_invariant: bool = False,
        q_fp8: Literal["never", "always", "auto"] = "never",
        return_lse: bool = False,
    ) -> Array:
        """Latent attention over a paged cache. Gives `out`, or with `return_lse` also `lse`."""
        arguments = dict(
            q=q,
            kv=kv,
            q_scale=q_scale,
            kv_scale=kv_scale,
            qo_indptr=qo_indptr,
            kv_indptr=kv_indptr,
            kv_indices=kv_indices,
            kv_lens=kv_lens,
            block_table=block_table,
            topk_indices=topk_indices,
            out=out,
            lse=lse,
            sm_scale=sm_scale,
            logit_cap=logit_cap,
            causal=causal,
            num_splits=num_splits,
            batch_invariant=batch_invariant,
            q_fp8=q_fp8,
        )
        if return_lse:
            return tuple(self._call("mla_decode", ("out", "lse"), arguments))
        return self._call("mla_decode", ("out",), arguments)[0]

    def mla_append(
        self, *, rows: Array, slots: Array, kv: Array, kv_scale: Array | float | None = None
    ) -> None:
        """Writes `rows` into the cache `kv`, in its format."""
        arguments = dict(rows=rows, slots=slots, kv=kv, kv_scale=kv_scale)
        self._call("mla_append", (), arguments)

    def quantize_fp8(
        self, *, x: Array, out: Array | None = None, scale: Array | None = None
    ) -> tuple[Array, Array]:
        """Gives `x` in e4m3, and its one scale."""
        arguments = dict(x=x, out=out, scale=scale)
        out, scale = self._call("quantize_fp8", ("out", "scale"), arguments)
        return out, scale

    def nvfp4_gemv(
        self,
        *,
        x: Array,
        w: Array,
        w_scale: Array | None = None,
        x_scale: Array | None = None,
        alpha: Array | float | None = None,
        bias: Array | None = None,
        expert_ids: Array | None = None,
        out: Array | None = None,
        out_dtype: OutDtype | None = None,
        scale_layout: Literal["plain", "blocked"] = "plain",
    ) -> Array:
        """Multiplies 1 to 16 tokens by NVFP4 weights. A published layer brings its own scales."""
        arguments = dict(
            x=x,
            w=w,
            w_scale=w_scale,
            x_scale=x_scale,
            alpha=alpha,
            bias=bias,
            expert_ids=expert_ids,
            out=out,
            out_dtype=out_dtype,
            scale_layout=scale_layout,
        )
        return self._call("nvfp4_gemv", ("out",), arguments)[0]

    def gemv(
        self,
        *,
        x: Array,
        w: Array,
        alpha: Array | float | None = None,
        bias: Array | None = None,
        expert_ids: Array | None = None,
        out: Array | None = None,
        out_dtype: OutDtype | None = None,
    ) -> Array:
        """Multiplies 1 to 16 tokens by 16-bit weights."""
        arguments = dict(
            x=x, w=w, alpha=alpha, bias=bias, expert_ids=expert_ids, out=out, out_dtype=out_dtype
        )
        return self._call("gemv", ("out",), arguments)[0]

    def gdn_decode(
        self,
        *,
        mixed_qkv: Array,
        a: Array,
        b: Array,
        a_log: Array,
        dt_bias: Array,
        state: Array,
        state_indices: Array,
        cu_seqlens: Array,
        num_accepted_tokens: Array,
        output_gate: Array,
        norm_weight: Array,
        out: Array | None = None,
        scale: float = 128**-0.5,
        norm_eps: float = 1e-6,
        activation: Literal["silu", "sigmoid"] = "silu",
        first_live_slot: int = 1,
    ) -> Array:
        """The Gated DeltaNet step with its gated norm. Updates `state`."""
        arguments = dict(
            mixed_qkv=mixed_qkv,
            a=a,
            b=b,
            a_log=a_log,
            dt_bias=dt_bias,
            state=state,
            state_indices=state_indices,
            cu_seqlens=cu_seqlens,
            num_accepted_tokens=num_accepted_tokens,
            output_gate=output_gate,
            norm_weight=norm_weight,
            out=out,
            scale=scale,
            norm_eps=norm_eps,
            activation=activation,
            first_live_slot=first_live_slot,
        )
        return self._call("gdn_decode", ("out",), arguments)[0]

    def gdn_conv(
        self,
        *,
        x: Array,
        weight: Array,
        conv_state: Array,
        state_indices: Array,
        cu_seqlens: Array,
        num_accepted_tokens: Array,
        bias: Array | None = None,
        out: Array | None = None,
        first_live_slot: int = 1,
    ) -> Array:
        """The causal convolution before gdn_decode. Updates `conv_state`."""
        arguments = dict(
            x=x,
            weight=weight,
            conv_state=conv_state,
            state_indices=state_indices,
            cu_seqlens=cu_seqlens,
            num_accepted_tokens=num_accepted_tokens,
            bias=bias,
            out=out,
            first_live_slot=first_live_slot,
        )
        return self._call("gdn_conv", ("out",), arguments)[0]

    def copy(
        self,
        *,
        src: Array,
        dst: Array,
        src_rows: Array | None = None,
        dst_rows: Array | None = None,
    ) -> None:
        """`dst[dst_rows[i]] = src[src_rows[i]]`, along the first axis."""
        arguments = dict(src=src, dst=dst, src_rows=src_rows, dst_rows=dst_rows)
        self._call("copy", (), arguments)
