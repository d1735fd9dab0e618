#!/usr/bin/env python3
"""Checks and times other projects' kernels beside ours, and prints decoded-bench's JSON with them.

Data, checks and timing are those of libdecoded_bench.so, so every kernel gets the same treatment.
A peer is an adapter file that defines:

    NAME = "Example"       # its column in the tables
    ERROR_LIMIT = 2e-2     # optional, for a peer that is less accurate than our limits allow

    def kernels(row):      # yields nothing for a row that it cannot serve
        q = [row.tensor("q", i) for i in range(row.sets)]
        ...                # plan, repack and allocate here, outside the timing
        yield launch       # launch(i) enqueues one call for set i on row.stream

`launch` is captured in a graph, so it must not allocate or wait. It writes the row's own outputs,
or else the adapter yields `(launch, collect)`, where `collect(i)` moves the results there for the
check. Of several kernels that an adapter yields, the fastest counts.
"""

import argparse
import ctypes
import json
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Launch = Callable[[int], object]
Figures = dict[str, Any]

BUILD = Path(os.environ.get("DECODED_BUILD", Path(__file__).resolve().parents[2] / "build"))
MAX_DIMS = 6
MESSAGE_SIZE = 508
BAD_ARGUMENT = 1
KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)


class BenchError(Exception):
    """A kernel could not run, or its result was wrong."""


class RawError(ctypes.Structure):
    _fields_ = (("code", ctypes.c_int), ("message", ctypes.c_char * MESSAGE_SIZE))


class RawTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("ndim", ctypes.c_int32),
        ("shape", ctypes.c_int64 * MAX_DIMS),
        ("strides", ctypes.c_int64 * MAX_DIMS),
    )


@dataclass(frozen=True)
class Tensor:
    """Dense device memory. `torch.as_tensor(tensor).view(dtype)` wraps it without a copy."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    element_bytes: int

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {
            "version": 2,
            "data": (self.address, False),
            "shape": self.shape,
            "typestr": "|u1" if self.element_bytes == 1 else f"<i{self.element_bytes}",
        }


class Bench:
    """bench.h, with exceptions. An adapter sees it as the row that is loaded."""

    def __init__(self, library: Path, backend: str) -> None:
        self._library = ctypes.CDLL(str(library))
        self._library.bench_row_at.restype = ctypes.POINTER(ctypes.c_char_p)
        self._library.bench_row_matches.restype = ctypes.c_bool
        self._library.bench_backend_name.restype = ctypes.c_char_p
        self._library.bench_device_name.restype = ctypes.c_char_p
        self._library.bench_op.restype = ctypes.c_char_p
        self._library.bench_option.restype = ctypes.c_double
        self._library.bench_stream.restype = ctypes.c_void_p
        self._library.dcd_dtype_name.restype = ctypes.c_char_p
        self._session = ctypes.c_void_p()
        self._checked("bench_open", backend.encode(), ctypes.byref(self._session))
        self.backend: str = self._library.bench_backend_name(self._session).decode()
        self.device: str = self._library.bench_device_name(self._session).decode()
        self.stream: int = self._library.bench_stream(self._session)
        self.name = self.op = ""
        self.sets = 0

    def _checked(self, function: str, *arguments: object) -> None:
        error = RawError()
        if getattr(self._library, function)(*arguments, ctypes.byref(error)) != 0:
            raise BenchError(error.message.decode())

    def _measure(self, function: str, launch: Launch | None, *arguments: object) -> float:
        raised: list[Exception] = []

        def callback(_session: int, index: int, _error: int) -> int:
            try:
                launch(index)
            except Exception as exception:  # it cannot pass through C
                raised.append(exception)
                return BAD_ARGUMENT
            return 0

        kernel = KERNEL(callback) if launch else self._library.bench_launch
        figure = ctypes.c_double()
        try:
            self._checked(function, self._session, kernel, *arguments, ctypes.byref(figure))
        finally:
            if raised:
                raise raised[0]
        return figure.value

    def rows(self, patterns: list[str]) -> Iterator[str]:
        """Loads each row that matches in turn."""
        index = 0
        while row := self._library.bench_row_at(index):
            index += 1
            matches = (self._library.bench_row_matches(row, text.encode()) for text in patterns)
            if patterns and not any(matches):
                continue
            self._checked("bench_load", self._session, row)
            self.name = row[0].decode()
            self.op = self._library.bench_op(self._session).decode()
            self.sets = self._library.bench_sets(self._session)
            yield self.name

    def tensor(self, name: str, index: int = 0) -> Tensor:
        """One set's tensor, by its name in docs/ops.md."""
        raw = RawTensor()
        self._checked("bench_tensor", self._session, name.encode(), index, ctypes.byref(raw))
        dtype = self._library.dcd_dtype_name(raw.dtype).decode()
        shape = tuple(raw.shape[: raw.ndim])
        return Tensor(raw.data, dtype, shape, self._library.dcd_dtype_size(raw.dtype))

    def has(self, name: str) -> bool:
        """Whether the row's call has that tensor."""
        raw = ctypes.byref(RawTensor())
        return self._library.bench_tensor(self._session, name.encode(), 0, raw, None) == 0

    def option(self, index: int) -> float:
        """By its place among the op's options. A choice is a number too, and none is NaN."""
        return self._library.bench_option(self._session, index)

    def plan(self) -> None:
        self._checked("bench_plan", self._session)

    def check(self, launch: Launch | None = None, allowed: float = 0) -> float:
        """The worst sampled error. With no `launch`, this and `time` run our own kernel."""
        return self._measure("bench_check", launch, ctypes.c_double(allowed))

    def time(self, launch: Launch | None = None) -> float:
        return self._measure("bench_time", launch)

    def floor(self) -> Figures:
        floor, target = ctypes.c_double(), ctypes.c_double()
        self._checked("bench_floor", self._session, ctypes.byref(floor), ctypes.byref(target))
        return {"floor_us": floor.value, "target_us": target.value}


def measure_ours(bench: Bench, through_ops: bool) -> Figures:
    try:
        if through_ops:
            from ops_rows import launcher  # it needs PyTorch

            return measure_kernel(bench, launcher(bench), 0)
        bench.plan()
        return {"error": bench.check(), "us": bench.time()}
    except Exception as error:  # decoded.ops has errors of its own
        return {"error": None, "us": None, "failure": str(error)}


def measure_kernel(bench: Bench, kernel: Launch | tuple[Launch, ...], allowed: float) -> Figures:
    steps = kernel if isinstance(kernel, tuple) else (kernel,)
    error = bench.check(lambda index: [step(index) for step in steps], allowed)
    return {"error": error, "us": bench.time(steps[0])}


def measure_peer(bench: Bench, adapter: dict[str, Any]) -> Figures | None:
    allowed = adapter.get("ERROR_LIMIT", 0)
    try:
        found = [measure_kernel(bench, kernel, allowed) for kernel in adapter["kernels"](bench)]
    except Exception as error:  # whatever an adapter raises fails that peer's row alone
        return {"error": None, "us": None, "failure": f"{type(error).__name__}: {error}"}
    return min(found, key=lambda figures: figures["us"], default=None)


def measure_row(bench: Bench, adapters: list[dict[str, Any]], through_ops: bool) -> Figures:
    ours = measure_ours(bench, through_ops)
    peers = {adapter["NAME"]: measure_peer(bench, adapter) for adapter in adapters}
    served = {name: figures for name, figures in peers.items() if figures}
    return {"name": bench.name, **ours, **bench.floor(), "device": bench.device, "peers": served}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("adapters", nargs="*", type=Path, metavar="ADAPTER")
    parser.add_argument("--rows", nargs="+", default=[], metavar="PATTERN", help="default: all")
    parser.add_argument("--backend", default="auto")
    parser.add_argument(
        "--ops", action="store_true", help="call our kernels through decoded.ops and PyTorch"
    )
    parser.add_argument(
        "--library",
        type=Path,
        default=BUILD / "lib/libdecoded_bench.so",
        help="default: libdecoded_bench.so in $DECODED_BUILD/lib, or this checkout's build/lib",
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    bench = Bench(arguments.library.resolve(), arguments.backend)
    adapters = [runpy.run_path(str(path)) for path in arguments.adapters]
    rows: list[Figures] = []
    print("[", end="")
    try:
        for _ in bench.rows(arguments.rows):
            row = measure_row(bench, adapters, arguments.ops)
            print("," if rows else "", "\n  ", json.dumps(row), sep="", end="", flush=True)
            rows.append(row)
    finally:
        print("\n]")
    if not rows:
        raise BenchError("no row matches; decoded-bench --list names them")
    results = [figures for row in rows for figures in (row, *row["peers"].values())]
    return int(any("failure" in figures for figures in results))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchError, OSError) as failure:
        sys.exit(f"peers.py: {failure}")
