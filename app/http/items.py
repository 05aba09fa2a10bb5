"""`GET /v1/items`, which reads one item or pages through the catalogue."""

from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...models.catalogue.conditions import Conditions
from ...models.core.hashing import NO_ID, hash_item_id
from ...models.core.ragged import to_id_array
from ...models.errors import UserError
from ...streams.schema.messages import DEFAULT_PAGE_SIZE, ItemPage, check_nesting
from ...streams.schema.rule_limits import check_rule_limits
from ...streams.state.client.redis_state import RedisState
from ...streams.state.items.listing import find_catalogue_items
from ...streams.state.lookup import read_stored_items
from .routes import build_json_response, convert_to_user_error, get_required_id, parse_count_parameter

_PARAMETERS = ("item_id", "filter", "cursor", "n")


class ItemRoutes:
    """The handler of `GET /v1/items`."""

    def __init__(self, state: RedisState) -> None:
        self._state = state

    def get_routes(self) -> list[Route]:
        return [Route("/v1/items", self.get_items)]

    def get_items(self, request: Request) -> Response:
        if "item_id" not in request.query_params:
            return build_json_response(self._read_page(request))
        items = read_stored_items(self._state, to_id_array([hash_item_id(get_required_id(request, "item_id"))]))
        if not items:
            raise HTTPException(404, "nothing is stored about this item")
        return build_json_response(items[0])

    def _read_page(self, request: Request) -> ItemPage:
        if unknown_names := request.query_params.keys() - _PARAMETERS:
            raise UserError(f"the query parameter {min(unknown_names)[:60]!r} is none of {', '.join(_PARAMETERS)}")
        item_ids, last_id = find_catalogue_items(
            self._state,
            _parse_filter(request.query_params.get("filter")),
            _parse_cursor(request.query_params.get("cursor")),
            parse_count_parameter(request, DEFAULT_PAGE_SIZE),
        )
        return ItemPage(read_stored_items(self._state, item_ids), None if last_id is None else f"{last_id:016x}")


def _parse_filter(text: str | None) -> Conditions | None:
    with convert_to_user_error("filter: "):
        conditions = msgspec.json.decode(text or "{}", type=dict[str, Any])
        check_nesting(conditions)
    check_rule_limits([{"filter": conditions}])
    return Conditions.from_mapping(conditions) if conditions else None


def _parse_cursor(text: str | None) -> int:
    if text and not (len(text) == 16 and set(text) <= set("0123456789abcdef")):
        raise UserError("cursor must be the cursor of an earlier page")
    return int(text, 16) if text else NO_ID
