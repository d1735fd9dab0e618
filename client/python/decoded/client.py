"""Connecting to a daemon."""

import ctypes
import functools
import json
import math
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _arrays, _checkpoint, _cuda, _dtypes, _native, errors
from ._buffer import Buffer, find_mapped
from ._native import check, encode
from ._native import client as lib
from ._placement import Placement
from ._served import allocate, make_call
from ._session import Link, Session
from ._signatures import Array, Ops
from ._view import View
from ._worker import Worker
from .builder import ModelBuilder, make_spec
from .model import Model, find_models
from .request import complete
from .step import Step
from .tensor import Tensor

Memory = Literal["device", "host"]
_PRIORITIES = ("normal", "low", "high")
_REPLACE, _MAPPABLE = 1, 2


def _milliseconds(name: str, seconds: float | None) -> int:
    if seconds is not None and not seconds >= 0:
        raise errors.BadArgument(f"{name}: got {seconds}, needs seconds or None")
    return -1 if seconds is None or seconds * 1000 >= 2**31 - 1 else math.ceil(seconds * 1000)


def connect(
    url: str | None = None,
    *,
    name: str | None = None,
    auth: str | None = None,
    tls_ca_file: str | os.PathLike[str] | None = None,
    priority: Literal["low", "normal", "high"] = "normal",
    timeout: float | None = 60.0,
    wait: float | None = 0.0,
    reconnect: float | None = 10.0,
    stats_url: str | None = None,
) -> "Client":
    """Connects to `url`; without one to $DECODED_URL, this user's daemon or the system's.

    `auth` is the contents of the daemon's token file. In seconds, with None for no limit: `timeout`
    bounds each wait for an answer, `wait` that for a daemon to appear, and `reconnect` that for a
    lost one to come back. `stats_url` is needed only where it is not beside an ipc:// `url`.
    """
    if priority not in _PRIORITIES:
        raise errors.BadArgument(f"priority: got {priority!r}, needs low, normal or high")
    if timeout == 0:
        raise errors.BadArgument("timeout: got 0, needs more, or None for no limit")
    options = _native.Options(
        ctypes.sizeof(_native.Options),
        None if name is None else encode(name),
        None if auth is None else encode(auth),
        None if tls_ca_file is None else encode(os.fspath(tls_ca_file)),
        _PRIORITIES.index(priority),
        _milliseconds("timeout", timeout),
        _milliseconds("wait", wait),
        _milliseconds("reconnect", reconnect) or 1,
    )
    address, worker = None if url is None else encode(url), Worker()

    def job() -> Link:
        handle = ctypes.c_void_p()
        try:
            check(lib.dcd_connect, address, options, handle)
        except errors.Error:
            worker.stop()
            raise
        return Link(Session(handle, worker, timeout))

    return Client(worker.call(job), options, url, stats_url)


class Client(Ops):
    """From decoded.connect. Its ops run in the daemon and wait. Threads may share it."""

    def __init__(
        self, link: Link, options: _native.Options, url: str | None, stats_url: str | None
    ) -> None:
        self._link, self._options, self._url, self._stats_url = link, options, url, stats_url
        self.backend: str = link.session.backend

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:  # the daemon may be stuck, so the rest goes on unseen
            self._link.current = None
        self.close()

    def close(self) -> None:
        """Frees all that the client has in the daemon, once no array views its memory any more."""
        session, self._link.current = self._link.current, None
        if session is None:
            return
        session.wakeups.wake_all()
        worker, remains = session.worker, weakref.ref(session)
        worker.call(lambda: None)  # earlier jobs hold the session
        del session
        if remains() is None:
            worker.join()

    def info(self, key: str) -> str | int:
        """A field of the protocol's `hello`, such as "device.name" or "limits.inline_bytes"."""
        session = self._link.session
        text: bytes | None = lib.dcd_info_text(session.handle, encode(key))
        number: int = lib.dcd_info_number(session.handle, encode(key))
        if text is None and number < 0:
            raise errors.NotFound(f"the daemon told nothing under '{key}'")
        return number if text is None else text.decode()

    def stats(self) -> dict[str, Any]:
        """The daemon's counters, as `decodectl stats --json` gives them. It waits for no work."""
        _ = self._link.session  # raises if the client is closed
        url = self._stats_url
        if url is None and self._url is not None:
            if not self._url.startswith("ipc://"):
                raise errors.BadArgument(f"{self._url} needs a stats_url, given to connect")
            url = f"{self._url}.stats"
        address = None if url is None else encode(url)

        def job() -> bytes:
            text = ctypes.c_void_p()
            check(lib.dcd_stats, address, self._options, text)
            found = ctypes.string_at(text)
            lib.dcd_stats_free(text)
            return found

        worker = Worker()  # the session's may be waiting for the client's work
        try:
            return dict(json.loads(worker.call(job)))
        finally:
            worker.stop()

    # ---- Models ----

    def add_model(
        self,
        folder: str | os.PathLike[str],
        name: str | None = None,
        *,
        random: bool = False,
        cache: Literal["bf16", "fp8"] = "bf16",
        context: int = 0,
        pool_tokens: int = 0,
        pool_sequences: int = 0,
        progress: _checkpoint.Progress | None = None,
    ) -> Model:
        """Reads a model's folder in this process, and gives the model to every client.

        See docs/families.md. What is left on disk, such as a vision tower, gets a warning.
        """
        options = _checkpoint.add_options(name, random, cache, context, pool_tokens, pool_sequences)
        options.added_name = added = ctypes.create_string_buffer(_checkpoint.NAME_BYTES)
        with _checkpoint.observer(progress) as options.observer:
            self._link.session.ask(lib.dcd_model_add, encode(os.fspath(folder)), options)
        return self.model(added.value.decode())

    def model(self, name: str) -> Model:
        """A model that any client has added."""
        return find_models(self._link, name)[0]

    def models(self) -> list[Model]:
        return find_models(self._link, None)

    def build_model(
        self,
        name: str,
        *,
        vocabulary: int,
        context: int,
        page_tokens: int = 64,
        end_tokens: Sequence[int] = (),
        sampling: Mapping[str, float] | None = None,
        pool_tokens: int = 0,
        pool_sequences: int = 0,
    ) -> ModelBuilder:
        """Starts a model of your own. By default the free memory decides the size of its pool."""
        spec = make_spec(
            name,
            end_tokens,
            sampling or {},
            vocabulary=vocabulary,
            context=context,
            page_tokens=page_tokens,
            pool_tokens=pool_tokens,
            pool_sequences=pool_sequences,
        )
        return ModelBuilder(self._link, spec)

    # ---- Calls and steps ----

    def _call(self, op: str, outputs: tuple[str, ...], arguments: dict[str, Any]) -> list[Array]:
        call, results = make_call(self._link, op, outputs, arguments)
        placement = Placement(self._link, [call], may_inline=True)
        try:
            complete(placement, True, lib.dcd_submit, placement.handles, 1, 0).wait()
        except errors.BadIndex as failure:
            failure.outputs = dict(zip(outputs, results, strict=True))
            raise
        return results

    def record(self, tokens: int = 0, sequences: int = 0) -> Step:
        """`with client.record() as step:` collects the calls made on `step`, and prepares them.

        With the most `tokens` or `sequences`, each run may have its own number: see Step.open.
        """
        return Step(self._link, tokens, sequences)

    def synchronize(self) -> None:
        """Waits for all submitted and enqueued runs, and raises an error of theirs, once.

        One that a Request.wait has raised does not count.
        """
        session = self._link.session
        if session.gpu is not None and session.stream_doorbells:
            session.worker.call(functools.partial(_cuda.synchronize, session.gpu))
        failures: list[errors.Error] = []
        try:
            session.ask(lib.dcd_sync)
        except errors.Error as failure:
            failures.append(failure)
        if session.stream_failure:
            failures.append(session.stream_failure)
            session.stream_failure = None
        for bell in list(session.stream_doorbells.values()):
            if lib.dcd_doorbell_error(bell.handle, bell.failure):
                failures.append(bell.exception())
        failures.sort(key=lambda each: not isinstance(each, errors.OutcomeUnknown))
        del failures[1:]
        if failures:
            raise failures.pop()

    def close_imports(self) -> None:
        """Lets go of this process's CUDA tensors now, and not a second after their last call."""
        session = self._link.session
        session.worker.call(lambda: session.imports.close_idle(0))

    # ---- Memory ----

    def empty(self, shape: int | Sequence[int], dtype: Any, memory: Memory = "device") -> Tensor:
        """Zeroed memory in the daemon. "host" is pinned, for a client with no GPU context."""
        if memory not in ("device", "host"):
            raise errors.BadArgument(f"memory: got {memory!r}, needs 'device' or 'host'")
        return allocate(self._link, shape, dtype, memory)

    def tensor(self, array: Array, memory: Memory = "device") -> Tensor:
        """A copy of `array` in the daemon."""
        view = _arrays.view_of(_arrays.contiguous(array))
        made = self.empty(view.shape, view.dtype, memory)
        self._write(made._view, view)
        return made

    def write(self, tensor: Tensor, array: Array) -> None:
        """Copies `array` into a tensor of its shape and dtype, over any URL."""
        target, view = self._own(tensor), _arrays.view_of(_arrays.contiguous(array))
        as_bytes = target.itemsize == view.itemsize and "u8" in (target.dtype, view.dtype)
        if view.shape != target.shape or not (view.dtype == target.dtype or as_bytes):
            raise errors.BadArgument(
                f"got {view.dtype} {list(view.shape)}, needs {target.dtype} {list(target.shape)}"
            )
        self._write(target, view._replace(dtype=target.dtype))

    def _write(self, target: View, source: View) -> None:
        session = self._link.session
        source = find_mapped(session, source)
        if source.buffer or (source.device is not None and session.can_import):
            try:
                return self._copy(target, source)
            except errors.Unsupported:  # memory that cannot be imported
                if source.buffer:
                    raise
        values = np.asarray(source.load(), order="C")
        if not (target.is_dense and target.buffer):
            return self._copy(target, _arrays.view_of(values)._replace(dtype=target.dtype))
        session.wait_for_streams()
        session.ask(
            lib.dcd_write, target.buffer.handle, target.address, values.ctypes, values.nbytes
        )

    def _copy(self, target: View, source: View) -> None:
        """The op takes rows with a contiguous last axis, which an added axis of 1 always is."""
        if len(target.shape) < 2 or target.strides[-1] != 1 or source.strides[-1] != 1:
            if len(target.shape) == _native.MAX_DIMS:
                for i in range(target.shape[0]):
                    self._copy(target.sliced(i), source.sliced(i))
                return
            target, source = (each.reshaped(*(each.shape or (1,)), 1) for each in (target, source))
        self.copy(src=source, dst=target)

    def read(self, tensor: Tensor) -> NDArray[Any]:
        """A copy of the tensor on the host, over any URL."""
        session, view = self._link.session, self._own(tensor)
        if view.is_sparse:
            values = np.empty(view.shape, _dtypes.TO_NUMPY[view.dtype])
            self._copy(_arrays.view_of(values)._replace(dtype=view.dtype), view)
            return values
        memory = np.empty(view.span, np.uint8)
        session.wait_for_streams()
        session.ask(lib.dcd_read, tensor._buffer.handle, view.address, memory.ctypes, memory.size)
        return np.asarray(view.over(memory), order="C")

    def _own(self, tensor: Tensor) -> View:
        if not isinstance(tensor, Tensor):
            raise errors.BadArgument(f"got {type(tensor).__name__}, needs a decoded.Tensor")
        if tensor._buffer.link is not self._link:
            raise errors.BadHandle("the tensor belongs to another client")
        return tensor._view

    # ---- Published tensors ----

    def publish(
        self, tensors: Mapping[str, Any], *, mappable: bool = False, replace: bool = False
    ) -> None:
        """Gives every client copies of `tensors` by name, all or none. They outlive this client.

        A value is a tensor, or a layer: a mapping from argument names to tensors, as nvfp4.quantize
        makes. With `mappable`, this user's processes may map them read-only. With `replace`, they
        take over names that exist.
        """
        session, copies = self._link.session, {}
        for name, value in tensors.items():
            parts = value if isinstance(value, Mapping) else {None: value}
            for part, array in parts.items():
                full = name if part is None else f"{name}:{part}"
                copies[encode(full)] = self._copy_to_weights(full, array, mappable)
        names = (ctypes.c_char_p * len(copies))(*copies)
        places = (_native.Tensor * len(copies))(
            *(_native.Tensor(each._buffer.handle, 0, each._view.layout) for each in copies.values())
        )
        flags = _REPLACE * bool(replace) | _MAPPABLE * bool(mappable)
        try:
            session.ask(lib.dcd_publish, names, places, len(copies), flags)
        finally:
            copies.clear()

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        prefix: str = "",
        mappable: bool = False,
        replace: bool = False,
        progress: _checkpoint.Progress | None = None,
    ) -> None:
        """Publishes a checkpoint's tensors and layers, as `decodectl load` does.

        Each layer that is refused gets a warning. `progress` is called with bytes done and in all.
        """
        flags = _REPLACE * bool(replace) | _MAPPABLE * bool(mappable)
        with _checkpoint.observer(progress) as observer:
            size = ctypes.sizeof(_native.LoadOptions)
            options = _native.LoadOptions(size, encode(prefix), flags, 0, observer)
            self._link.session.ask(lib.dcd_load, encode(os.fspath(path)), options, None)

    def _copy_to_weights(self, name: str, array: Array, mappable: bool) -> Tensor:
        try:
            view = _arrays.view_of(
                np.float32(array) if isinstance(array, float) else _arrays.contiguous(array)
            )
        except errors.BadArgument as cause:
            raise errors.BadArgument(f"{name}: {cause}") from None
        memory = "mappable_weights" if mappable else "weights"
        made = allocate(self._link, view.shape, view.dtype, memory)
        self._write(made._view, view)
        return made

    def lookup(self, name: str) -> Tensor:
        """A published tensor. A layer's tensors are named LAYER:ARGUMENT."""
        found = _native.Tensor()
        self._link.session.ask(lib.dcd_lookup, encode(name), found)
        view = View.of_layout(found.layout)
        buffer = Buffer(self._link, found.buffer, found.offset + view.span, None)
        return Tensor(view._replace(address=found.offset, buffer=buffer))

    def names(self, prefix: str = "") -> list[str]:
        found: list[str] = []

        def visit(entry: Any, _: object) -> int:
            found.append(entry.contents.name.decode())
            return 0

        self._link.session.ask(lib.dcd_list, encode(prefix), _native.Visitor(visit), None)
        return found

    def remove(self, *names: str) -> None:
        """Removes all of the published tensors and layers, or none."""
        whole: set[str] = set()
        for name in names:
            found = [each for each in self.names(name) if f"{each}:".startswith(f"{name}:")]
            whole.update(found or [name])  # the daemon refuses an unknown one
        texts = (ctypes.c_char_p * len(whole))(*map(encode, sorted(whole)))
        self._link.session.ask(lib.dcd_remove, texts, len(texts))
