"""One exception for each of the C library's error codes."""

from typing import Any, ClassVar


class Error(Exception):
    """`code` is the protocol's name for the error, and `call` the position of a step's bad call."""

    code: ClassVar[str] = "error"
    call: int | None = None


class BadArgument(Error, ValueError):
    code = "bad_argument"


class BadIndex(Error, IndexError):
    """The other requests got their results. `outputs` has a plain call's, by name."""

    outputs: dict[str, Any]
    code = "bad_index"


class BadMessage(Error):
    code = "bad_message"


class BadHandle(Error):
    code = "bad_handle"


class NotFound(Error, LookupError):
    code = "not_found"


class Exists(Error):
    code = "exists"


class Denied(Error):
    code = "denied"


class InUse(Error):
    code = "in_use"


class Limit(Error):
    code = "limit"


class OutOfMemory(Error):
    code = "out_of_memory"


class Busy(Error):
    code = "busy"


class Deadline(Error):
    code = "deadline"


class Timeout(Error, TimeoutError):
    code = "timeout"


class OutOfOrder(Error):
    code = "out_of_order"


class Expired(Error):
    code = "expired"


class OutcomeUnknown(Error):
    code = "outcome_unknown"


class Unsupported(Error):
    code = "unsupported"


class NoDevice(Error):
    code = "no_device"


class DeviceError(Error):
    code = "device_error"


class Disconnected(Error):
    code = "disconnected"


class Forked(Error):
    code = "forked"


class IO(Error):
    code = "io"


BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}
