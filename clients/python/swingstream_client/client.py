"""The synchronous and the asynchronous client."""

import time
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self, Unpack

import httpx2
import jwt
import msgspec
import tenacity

from .messages import Accepted, Forgotten, Id, Neighbour, Request, Result, Similar

type Records = Mapping[str, Any] | Iterable[Mapping[str, Any]]
_RETRIED_STATUS_CODES = (None, 502, 503, 504)


class SwingstreamError(Exception):
    """A request failed. `status_code` is None if no response arrived."""

    def __init__(self, message: str, status_code: int | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code


class _Call[Response](NamedTuple):
    """An HTTP request, and the type of its response."""

    method: str
    path: str
    response_type: type[Response]
    body: Any = None
    parameters: Mapping[str, Any] | None = None

    @property
    def is_write(self) -> bool:
        return self.response_type in (Accepted, Forgotten)


def _build_write(path: str, records: Records, spacing_ms: int) -> _Call[Accepted]:
    """Give each record without a timestamp one now, so that a retry sends a duplicate and not a new record."""
    record_list: list[Any] = [records] if isinstance(records, Mapping) else list(records)
    start_time = time.time_ns() // 1_000_000 - spacing_ms * (len(record_list) - 1)
    body = [
        {**record, "timestamp": start_time + spacing_ms * index} if record.get("timestamp") is None else dict(record)
        for index, record in enumerate(record_list)
    ]
    return _Call("POST", path, Accepted, body)


def _parse_response[Response](response: httpx2.Response, response_type: type[Response]) -> Response:
    try:
        if response.is_success:
            return msgspec.json.decode(response.content, type=response_type)
        message = msgspec.json.decode(response.content, type=dict[str, Any]).get("error")
    except msgspec.DecodeError:  # such as a proxy's error page
        message = None
    raise SwingstreamError(message or f"unexpected response with status {response.status_code}", response.status_code)


class _BaseClient:
    """What both clients share."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        *,
        timeout: float = 2.0,
        write_timeout: float = 10.0,
        retries: int = 3,
    ) -> None:
        """Timeouts are in seconds, for each attempt. Writes are retried up to `retries` times, and reads never."""
        self._url, self._api_key = url.rstrip("/"), api_key
        self._timeout, self._write_timeout, self._retries = timeout, write_timeout, retries

    def create_user_token(self, user_id: Id, lifetime: float = 3600) -> str:
        """Return a `user_token` for a page of this user, which is valid for `lifetime` seconds."""
        if not self._api_key:
            raise SwingstreamError("a user token is signed with the api_key, which is missing")
        if user_id in (None, ""):
            raise SwingstreamError("a user token needs a user_id")
        claims = {"sub": str(user_id), "exp": int(time.time() + lifetime)}
        return jwt.encode(claims, jwt.Key.from_secret(self._api_key, "HS256"))

    def _get_request_options(self, call: _Call[Any]) -> dict[str, Any]:
        return {
            "method": call.method,
            "url": f"{self._url}/{call.path}",
            "params": call.parameters,
            "content": None if call.body is None else msgspec.json.encode(call.body),
            "headers": {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {},
            "timeout": self._write_timeout if call.is_write else self._timeout,
        }

    def _get_retry_options(self, call: _Call[Any]) -> dict[str, Any]:
        return {
            "retry": tenacity.retry_if_exception(
                lambda error: isinstance(error, SwingstreamError) and error.status_code in _RETRIED_STATUS_CODES
            ),
            "stop": tenacity.stop_after_attempt(1 + self._retries * call.is_write),
            "wait": tenacity.wait_exponential_jitter(multiplier=0.2, max=5, jitter=0.2),
            "reraise": True,
        }

    def _build_connection_error(self, error: Exception) -> SwingstreamError:
        return SwingstreamError(f"swingstream does not answer at {self._url}: {type(error).__name__}")


class Client(_BaseClient):
    """A thread-safe client. Every method raises `SwingstreamError` if its request fails."""

    @cached_property
    def _http(self) -> httpx2.Client:
        return httpx2.Client()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def recommend(self, **fields: Unpack[Request]) -> Result:
        return self._send(_Call("POST", "v1/recommend", Result, fields))

    def send_events(self, events: Records) -> Accepted:
        """Send one event or several. Those without a timestamp keep their order."""
        return self._send(_build_write("v1/events", events, 1))

    def send_items(self, items: Records) -> Accepted:
        return self._send(_build_write("v1/items", items, 0))

    def get_similar_items(self, item_id: Id, n: int = 20) -> list[Neighbour]:
        return self._send(_Call("GET", "v1/similar", Similar, parameters={"item_id": item_id, "n": n})).items

    def forget_user(self, user_id: Id) -> None:
        self._send(_Call("DELETE", "v1/users", Forgotten, parameters={"user_id": user_id}))

    def _send[Response](self, call: _Call[Response]) -> Response:
        def send_once() -> Response:
            try:
                return _parse_response(self._http.request(**self._get_request_options(call)), call.response_type)
            except httpx2.TransportError as error:
                raise self._build_connection_error(error) from error

        return tenacity.Retrying(**self._get_retry_options(call))(send_once)


class AsyncClient(_BaseClient):
    """Like `Client`, for asyncio."""

    @cached_property
    def _http(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._http.aclose()

    async def recommend(self, **fields: Unpack[Request]) -> Result:
        return await self._send(_Call("POST", "v1/recommend", Result, fields))

    async def send_events(self, events: Records) -> Accepted:
        return await self._send(_build_write("v1/events", events, 1))

    async def send_items(self, items: Records) -> Accepted:
        return await self._send(_build_write("v1/items", items, 0))

    async def get_similar_items(self, item_id: Id, n: int = 20) -> list[Neighbour]:
        return (await self._send(_Call("GET", "v1/similar", Similar, parameters={"item_id": item_id, "n": n}))).items

    async def forget_user(self, user_id: Id) -> None:
        await self._send(_Call("DELETE", "v1/users", Forgotten, parameters={"user_id": user_id}))

    async def _send[Response](self, call: _Call[Response]) -> Response:
        async def send_once() -> Response:
            try:
                return _parse_response(await self._http.request(**self._get_request_options(call)), call.response_type)
            except httpx2.TransportError as error:
                raise self._build_connection_error(error) from error

        return await tenacity.AsyncRetrying(**self._get_retry_options(call))(send_once)
