"""Access control for the HTTP API: loopback clients of the same origin, or clients that send a key."""

import base64
import binascii
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, QueryParams
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ...models.errors import UserError
from ...streams.config import Settings

PUBLIC_PATHS = ("/healthz", "/livez", "/metrics")
ACCESS_HEADERS = frozenset([b"host", b"origin", b"sec-fetch-site", b"authorization"])


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_api_key_configured(settings: Settings) -> None:
    """Raise `UserError` if `settings.host` is not a loopback address and no API key is set."""
    if not is_loopback(settings.host) and not settings.api_key:
        raise UserError(f"--host {settings.host} is reachable from other machines: set SWINGSTREAM_API_KEY")


class AuthMiddleware:
    """ASGI middleware that checks the host, the origin and the key of each request, and selects its app."""

    def __init__(self, app: ASGIApp, public_app: ASGIApp, settings: Settings) -> None:
        self._app, self._public_app = app, public_app
        self._api_key, self._public_key = settings.api_key, settings.public_key
        self._allowed_origins = settings.allow_origin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        is_public = self._public_key and (
            self._has_public_key(headers)
            or QueryParams(scope["query_string"]).get("key") == self._public_key  # needs no CORS preflight
            or (scope["method"] == "OPTIONS" and "origin" in headers)
        )
        error_response = self._check_access(scope["path"], headers, bool(is_public))
        await (error_response or (self._public_app if is_public else self._app))(scope, receive, send)

    def has_full_access(self, path: str, raw_headers: list[tuple[bytes, bytes]]) -> bool:
        """Return whether a request without a query string may use every route. Reads only the `ACCESS_HEADERS`."""
        headers = Headers(raw=raw_headers)
        return not self._has_public_key(headers) and self._check_access(path, headers, False) is None

    def _has_public_key(self, headers: Headers) -> bool:
        return bool(self._public_key and _extract_api_key(headers) == self._public_key.encode())

    def _check_access(self, path: str, headers: Headers, is_public: bool) -> JSONResponse | None:
        """Return an error response, or None if access is allowed."""
        host = headers.get("host", "")
        # DNS rebinding: a page can resolve its own domain to 127.0.0.1, and then passes the same-origin check.
        if not self._api_key and not is_loopback(_parse_hostname(host)):
            return JSONResponse({"error": "without an API key, the address must be localhost or a loopback one"}, 403)
        is_cross_origin = headers.get("origin", f"//{host}").partition("//")[2] != host
        if is_public:
            is_allowed = (
                not is_cross_origin or "*" in self._allowed_origins or headers["origin"] in self._allowed_origins
            )
            return None if is_allowed else JSONResponse({"error": "this page's origin is not in --allow-origin"}, 403)
        if is_cross_origin or (path != "/" and headers.get("sec-fetch-site", "none") not in ("none", "same-origin")):
            return JSONResponse({"error": "pages of another origin may not use this API"}, 403)
        if (
            self._api_key
            and path not in PUBLIC_PATHS
            and not hmac.compare_digest(_extract_api_key(headers), self._api_key.encode())
        ):
            error_body = {"error": "send the API key as `Authorization: Bearer KEY`"}
            return JSONResponse(
                error_body, 401, {"WWW-Authenticate": 'Basic realm="swingstream: the password is the key"'}
            )
        return None


def _parse_hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _extract_api_key(headers: Headers) -> bytes:
    """Return the bearer token or, for a browser, the password of basic authentication."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return credentials.encode("latin-1") if scheme.lower() == "bearer" else b""
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except binascii.Error, ValueError:
        return b""
