"""Errors, in OpenAI's shape."""

from typing import Any

from .. import errors

_STATUS = {errors.BadArgument: 400, errors.Limit: 429, errors.Busy: 429, errors.NotFound: 404}
_UNAVAILABLE = (errors.Disconnected, errors.Expired, errors.Timeout, errors.OutOfMemory)


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param, self.status, self.code = param, status, code

    @staticmethod
    def of(cause: "errors.Error | ApiError") -> "ApiError":
        if isinstance(cause, ApiError):
            return cause
        status = 503 if isinstance(cause, _UNAVAILABLE) else _STATUS.get(type(cause), 500)
        code = "model_not_found" if status == 404 else cause.code
        return ApiError(str(cause), status=status, code=code)

    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        return {
            "error": {
                "message": str(self),
                "type": "server_error" if self.status >= 500 else kind,
                "param": self.param,
                "code": self.code,
            }
        }


class SetupError(ApiError):
    """Why a model cannot be served, in words for whoever runs the frontend."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=503)


def too_long(param: str, context: int, asked: str) -> ApiError:
    """Clients that shorten a conversation by themselves look for this code and these words."""
    return ApiError(
        f"this model's maximum context length is {context} tokens, and {asked}",
        param,
        code="context_length_exceeded",
    )
