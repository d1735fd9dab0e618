"""The memory of tensors that have to be copied for a call, in the pieces in which it travels."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from ._view import View, host_bytes

CallT = TypeVar("CallT")
_MOST_VIEWS_COMPARED, _MOST_WORK = 64, 10_000


@dataclass
class Use(Generic[CallT]):
    call: CallT
    name: str
    view: View
    is_read: bool
    is_written: bool


def _may_share(a: View, b: View) -> bool:
    """Goes by the addresses alone, so they may be a GPU's."""
    first, second = (each.over(host_bytes(each.address, each.span, None)) for each in (a, b))
    most_work: Any = _MOST_WORK  # numpy's stubs lack the numbers that it documents
    return bool(np.may_share_memory(first, second, most_work))


@dataclass
class Region(Generic[CallT]):
    """Tensors that overlap travel together, so that they overlap on the other side too."""

    start: int
    end: int
    uses: list[Use[CallT]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def is_read(self) -> bool:
        return any(use.is_read for use in self.uses)

    def sparse_parts(self) -> list[list[Use[CallT]]]:
        """If it is mostly gaps, and its tensors may as well travel apart: the uses of each."""
        by_tensor: dict[object, list[Use[CallT]]] = {}
        for use in self.uses:
            view = use.view
            by_tensor.setdefault((view.address, view.dtype, view.shape, view.strides), []).append(
                use
            )
        parts = list(by_tensor.values())
        views = [uses[0].view for uses in parts]
        if len(parts) > _MOST_VIEWS_COMPARED or not all(view.is_sparse for view in views):
            return []
        if 2 * sum(view.nbytes for view in views) > self.size:
            return []
        for a, b in itertools.combinations(parts, 2):
            if any(use.is_written for use in a + b) and _may_share(a[0].view, b[0].view):
                return []
        return parts


def regions(uses: Iterable[Use[CallT]]) -> Iterator[Region[CallT]]:
    region: Region[CallT] | None = None
    for use in sorted(uses, key=lambda use: use.view.address):
        start, end = use.view.address, use.view.address + use.view.span
        if region and start >= region.end:
            yield region
            region = None
        region = region or Region(start, end)
        region.end = max(region.end, end)
        region.uses.append(use)
    if region:
        yield region
