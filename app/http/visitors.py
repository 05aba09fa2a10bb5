"""The routes that read the stored data of a visitor, and that forget (erase) visitors."""

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...models.core.hashing import hash_session_id, hash_user_id
from ...models.core.ids import parse_external_id
from ...models.core.ragged import to_id_array
from ...models.errors import UserError
from ...streams.kafka.bounded_producer import BoundedProducer, OutgoingRecord
from ...streams.schema.messages import MAX_ERASURE_IDS, ErasureRecord, Forgotten
from ...streams.state.client.redis_state import RedisState
from ...streams.state.histories.writer import HistoryWriter
from ...streams.state.lookup import check_sessions_linked, check_visitors_stored, read_stored_visitor
from .routes import build_json_response


def _parse_visitor_ids(request: Request) -> tuple[list[str], list[str]]:
    """Return the external user ids and session ids in the query string of `request`."""
    external_user_ids, external_session_ids = (
        [
            external_id
            for raw_id in request.query_params.getlist(name)
            if (external_id := parse_external_id(raw_id, name))
        ]
        for name in ("user_id", "session_id")
    )
    if not external_user_ids and not external_session_ids:
        raise UserError("the query parameter user_id is missing, and so is session_id")
    if len(external_user_ids) + len(external_session_ids) > MAX_ERASURE_IDS:
        raise UserError(f"name at most {MAX_ERASURE_IDS:,} visitors at once")
    return external_user_ids, external_session_ids


class VisitorRoutes:
    """The handlers of `/v1/users`."""

    def __init__(self, state: RedisState, producer: BoundedProducer) -> None:
        self._state, self._producer = state, producer

    def get_routes(self) -> list[Route]:
        return [
            Route("/v1/users", self.get_visitor),
            Route("/v1/users", self.forget_visitors, methods=["DELETE"]),
        ]

    def get_visitor(self, request: Request) -> Response:
        external_user_ids, external_session_ids = _parse_visitor_ids(request)
        if len(external_user_ids) + len(external_session_ids) > 1:
            raise UserError("name one user_id or one session_id")
        visitor_record = read_stored_visitor(
            self._state, next(iter(external_user_ids), None), next(iter(external_session_ids), None)
        )
        if visitor_record is None:
            raise HTTPException(404, f"nothing is stored about this {'user' if external_user_ids else 'session'}")
        return build_json_response(visitor_record)

    async def forget_visitors(self, request: Request) -> Response:
        """Erase the visitors, including ids that Redis lacks: the event archive or Kafka may still contain them."""
        external_user_ids, external_session_ids = _parse_visitor_ids(request)
        visitor_ids = [*map(hash_user_id, external_user_ids), *map(hash_session_id, external_session_ids)]
        result = await run_in_threadpool(self._describe_visitors, external_user_ids, external_session_ids)
        # Write to Kafka first: the record then reaches the event archive, and Redis even if this process dies now.
        await self._producer.send_records(OutgoingRecord("forget", msgspec.json.encode(ErasureRecord(visitor_ids))))
        await run_in_threadpool(HistoryWriter(self._state).erase_visitors, to_id_array(visitor_ids))
        return build_json_response(result, 404 if result.error else 200)

    def _describe_visitors(self, external_user_ids: list[str], external_session_ids: list[str]) -> Forgotten:
        is_logged_in_by_session = dict(
            zip(
                external_session_ids,
                check_sessions_linked(self._state, list(map(hash_session_id, external_session_ids))),
                strict=True,
            )
        )
        stored_flags = self._check_ids_stored(external_user_ids, "user") + self._check_ids_stored(
            external_session_ids, "session"
        )
        id_kind_errors = self._describe_id_kind_errors(
            external_user_ids, "user", "session"
        ) + self._describe_id_kind_errors(external_session_ids, "session", "user")
        external_ids = [*external_user_ids, *external_session_ids]
        return Forgotten(
            forgotten=[
                external_id for external_id, is_stored in zip(external_ids, stored_flags, strict=True) if is_stored
            ],
            unknown=[
                external_id for external_id, is_stored in zip(external_ids, stored_flags, strict=True) if not is_stored
            ],
            logged_in=[external_id for external_id, is_logged_in in is_logged_in_by_session.items() if is_logged_in],
            error="; ".join(id_kind_errors) or None,
        )

    def _check_ids_stored(self, external_ids: list[str], id_kind: str) -> list[bool]:
        """Return whether Redis stores each of `external_ids` as an `id_kind`, which is "user" or "session"."""
        if id_kind == "user":
            return check_visitors_stored(self._state, list(map(hash_user_id, external_ids)))
        session_ids = list(map(hash_session_id, external_ids))
        return list(
            map(
                max,
                check_visitors_stored(self._state, session_ids),
                check_sessions_linked(self._state, session_ids),
                strict=True,
            )
        )

    def _describe_id_kind_errors(self, external_ids: list[str], id_kind: str, other_id_kind: str) -> list[str]:
        """Return an error message for each id that has events as `other_id_kind` and none as `id_kind`."""

        def has_events(external_id: str, id_kind: str) -> bool:
            return bool(
                read_stored_visitor(self._state, *((external_id, None) if id_kind == "user" else (None, external_id)))
            )

        return [
            f"{external_id!r} is a {other_id_kind}, not a {id_kind}, and its events remain: "
            f"forget it by {other_id_kind}_id"
            for external_id, is_stored in zip(
                external_ids, self._check_ids_stored(external_ids, other_id_kind), strict=True
            )
            if is_stored and has_events(external_id, other_id_kind) and not has_events(external_id, id_kind)
        ]
