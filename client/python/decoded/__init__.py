"""LLM decode kernels, from a daemon (`connect`) or in this process (`ops`). See docs/python.md."""

from . import _native, hf, nvfp4, ops, rope
from .builder import ModelBuilder
from .client import Client, connect
from .daemon import Daemon
from .errors import (
    IO,
    BadArgument,
    BadHandle,
    BadIndex,
    BadMessage,
    Busy,
    Deadline,
    Denied,
    DeviceError,
    Disconnected,
    Error,
    Exists,
    Expired,
    Forked,
    InUse,
    Limit,
    NoDevice,
    NotFound,
    OutcomeUnknown,
    OutOfMemory,
    OutOfOrder,
    Timeout,
    Unsupported,
)
from .model import Model
from .request import Request
from .sequence import Generation, Sequence, Token
from .step import Step
from .tensor import Tensor

__version__: str = _native.client.dcd_version().decode()
__all__ = [
    "BadArgument",
    "BadHandle",
    "BadIndex",
    "BadMessage",
    "Busy",
    "Client",
    "Daemon",
    "Deadline",
    "Denied",
    "DeviceError",
    "Disconnected",
    "Error",
    "Exists",
    "Expired",
    "Forked",
    "Generation",
    "IO",
    "InUse",
    "Limit",
    "Model",
    "ModelBuilder",
    "NoDevice",
    "NotFound",
    "OutOfMemory",
    "OutOfOrder",
    "OutcomeUnknown",
    "Request",
    "Sequence",
    "Step",
    "Tensor",
    "Timeout",
    "Token",
    "Unsupported",
    "connect",
    "hf",
    "nvfp4",
    "ops",
    "rope",
]
