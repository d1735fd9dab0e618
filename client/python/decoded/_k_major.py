"""The permuted views in which PyTorch code often holds a GEMV's tensors. See docs/ops/gemv.md."""

from ._view import View

_PADDED_ROWS = 128


def is_k_major(w: View) -> bool:
    """Whether weights are the view [M, K, L] of memory that is [L, M, K].

    No [E, M, K] looks like that, and nor does one with its last two axes swapped by mistake.
    """
    if len(w.shape) != 3 or w.strides[1] != 1:
        return False
    matrices_lie_apart = w.strides[2] >= (w.shape[0] - 1) * w.strides[0] + w.shape[1]
    return w.shape[2] == 1 or (w.strides[2] != 1 and matrices_lie_apart)


def by_contract(name: str, view: View, options: dict[str, str | float]) -> View:
    """A tensor of a call with K-major weights. Blocked scales also set their option."""
    if name in ("w_scale", "x_scale") and len(view.shape) == 6:
        options["scale_layout"] = "blocked"
        return view.permuted(5, 2, 4, 0, 1, 3).reshaped(view.shape[5], -1)
    if len(view.shape) != 3:
        return view
    if name in ("out", "residual"):
        return view.permuted(2, 1, 0)
    if name in ("x", "x_scale") and view.shape[0] == _PADDED_ROWS:
        view = view.sliced(slice(1))
    return view.permuted(2, 0, 1)
