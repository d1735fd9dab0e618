"""Who may ask: holders of an API key, and no web page but those allowed."""

import hashlib
import ipaddress
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .failures import ApiError
from .replies import error_response

OWNER = "decoded.owner"  # in a request's scope: whose kept sequences it may use


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _digest(key: bytes) -> str:
    """Looking digests up takes a time that says nothing of the keys."""
    return hashlib.sha256(key).hexdigest()


class Guard:
    def __init__(self, app: ASGIApp, keys: Collection[str], origins: Collection[str]) -> None:
        self._app, self._origins = app, origins
        self._owners = {_digest(key.encode()) for key in keys}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                self._check_page(headers := Headers(scope=scope))
                is_open = scope["path"].removeprefix(scope.get("root_path", "")) == "/health"
                scope[OWNER] = "" if is_open else self._owner(headers)
            except ApiError as refusal:
                app = error_response(refusal)
        await app(scope, receive, send)

    def _check_page(self, headers: Headers) -> None:
        """A browser names the page's origin. A page can also point its own name at 127.0.0.1."""
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        name = host if host.endswith("]") else host.rsplit(":", 1)[0]
        if not self._owners and not is_loopback(name):
            raise ApiError(
                "a server without an API key answers only under the name localhost or a loopback "
                "address. To use another name, start it with --api-key-file",
                status=403,
                code="host_not_allowed",
            )
        if origin not in (None, f"http://{host}", *self._origins):
            raise ApiError(
                "web pages may call this server only if --allow-origin names their origin",
                status=403,
                code="origin_not_allowed",
            )

    def _owner(self, headers: Headers) -> str:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        owner = _digest(key.strip().encode("latin-1"))
        if self._owners and (scheme.lower() != "bearer" or owner not in self._owners):
            raise ApiError(
                "send one of the server's API keys, as the header Authorization: Bearer KEY",
                status=401,
                code="invalid_api_key",
            )
        return owner
