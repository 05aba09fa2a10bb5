"""Converts requests and clicks to pipeline queries, with the fields that their results echo."""

from operator import attrgetter
from random import Random
from threading import Lock
from typing import Any, Literal, NamedTuple

import msgspec
from cachetools import LRUCache, cached

from ...models.catalogue.tokenizer import parse_search_text
from ...models.core.hashing import hash_event_type, hash_item_id, hash_session_id, hash_user_id
from ...models.core.ids import MAX_ID_LENGTH, parse_external_id
from ...models.core.type_names import normalise_event_type
from ...models.errors import UserError
from ...models.executor.stages import load_stages
from ...models.query import ItemTrace, Option, Query
from ..config import DateOrder, Settings
from .decode import validate_record_size
from .event import Event, parse_nullable_id, resolve_user_id
from .event_names import resolve_event_type
from .messages import (
    DEFAULT_RESULT_COUNT,
    MAX_ARRAY_LENGTH,
    MAX_LISTS,
    EncodedResult,
    RequestFields,
    check_nesting,
    make_nullable_type,
)
from .rule_limits import check_rule_limits
from .stemming import get_stemmer, get_stop_words
from .timestamps import to_millis

MAX_CACHED_OPTIONS, MAX_CACHED_OPTION_BYTES = 512, 1000
_PAGE_FIELDS = ("user_id", "session_id", "timestamp")
_RANDOM = Random()  # ids only need to be unique, and a system call for each would release the GIL


class Preset(NamedTuple):
    """A partial set of request fields, from a scenario, one of its arms or a request."""

    fields: dict[str, Any]  # fields of `RequestFields`
    options: dict[Option[Any], Any]  # parsed values; None represents an empty list or object

    def merge_overrides(self, overrides: Preset) -> Preset:
        """Return this preset with `overrides` applied. For options that can be combined, both values apply."""
        options = self.options | overrides.options
        for option, value in self.options.items():
            if option.combine and value is not None:
                override_value = overrides.options.get(option)
                options[option] = value if override_value is None else option.combine(value, override_value)
        return Preset(self.fields | overrides.fields, options)


class ParsedRequest(NamedTuple):
    """A validated request: the pipeline query, and the fields that its result needs."""

    request_id: str
    user_id: str | None
    session_id: str | None
    cause: Literal["request", "click"]
    model: str | None
    query: Query
    external_ids: dict[int, str]  # by hashed id, for the items that the request contains
    scenario: str | None = None
    arm: str | None = None
    # The request's own fields, until its scenario is applied. Until then, `query` has only the visitor and time.
    overrides: Preset | None = None
    should_record_impressions: bool = True
    experiment_id: int = 0
    fields: tuple[str, ...] = ()
    should_explain_result: bool = False  # whether `explain` is true
    is_public: bool = False  # whether the caller has only the public key, and so may not see why an item is listed
    lists: tuple[ParsedRequest, ...] = ()  # of a page, whose own `query` is unused

    def replace_in_lists(self, **changes: Any) -> ParsedRequest:
        """Return this request with `changes`, which also apply to its lists."""
        return self._replace(**changes, lists=tuple(request._replace(**changes) for request in self.lists))

    def build_result(
        self, model: str | None = None, items: msgspec.Raw | None = None, error: str | None = None
    ) -> EncodedResult:
        return EncodedResult(
            self.request_id,
            self.user_id,
            self.session_id,
            self.cause,
            model,
            self.scenario,
            self.arm,
            items,
            error=error,
        )


class RequestParser:
    """Parses requests, including the options of all stages and plugins."""

    def __init__(self, settings: Settings) -> None:
        self.options = load_stages(settings.plugin).options
        self._get_option_values = attrgetter(*(option.name for option in self.options))
        self._parse_option_cached = cached(LRUCache(MAX_CACHED_OPTIONS), lambda *arguments: arguments[:2], Lock())(
            lambda option, _, value: option.parse(value)
        )
        self._stem = get_stemmer(settings.language)
        self._stop_words = get_stop_words(settings.language)
        self._type_weights = settings.type_weights
        self._date_order: DateOrder | None = settings.date_order
        option_fields = [
            (option.name, make_nullable_type(option.type, max_length=option.max_length, description=option.about), None)
            for option in self.options
        ]
        self.list_type = msgspec.defstruct("ListRequest", option_fields, bases=(RequestFields,))
        self.list_type.__doc__ = "The request for one list of a page."
        list_array_type: Any = list[self.list_type]  # pyright: ignore[reportInvalidTypeForm]
        lists_type = make_nullable_type(
            list_array_type, min_length=1, max_length=MAX_LISTS, description="Several lists for one page, by priority."
        )
        self.message_type = msgspec.defstruct("RequestMessage", [("lists", lists_type, None)], bases=(self.list_type,))
        self.message_type.__doc__ = RequestFields.__doc__
        self._decoder = msgspec.json.Decoder(self.message_type)

    def parse_request(self, record: bytes | None) -> ParsedRequest:
        """Parse the JSON `record`. Any exception means that the request is invalid."""
        message: Any = self._decoder.decode(validate_record_size(record))
        user_id = None if message.user_id is None else parse_nullable_id(message.user_id, "user_id")
        session_id = None if message.session_id is None else parse_nullable_id(message.session_id, "session_id")
        user_id = resolve_user_id(user_id, session_id)
        time = None if message.timestamp in (None, "") else to_millis(message.timestamp, self._date_order)
        request_id = parse_external_id(message.request_id, "request_id") or generate_request_id()
        if message.filter or message.boost or message.max_per or message.lists:
            check_rule_limits(map(msgspec.structs.asdict, (message, *(message.lists or ()))))
        hashed_user_id, hashed_session_id = hash_user_id(user_id), hash_session_id(session_id)
        if message.scenario or message.lists:
            visitor_query = Query(user=hashed_user_id, session=hashed_session_id, time=time)
            overrides = self.build_preset(message)
            request = ParsedRequest(
                request_id, user_id, session_id, "request", None, visitor_query, {}, message.scenario, None, overrides
            )
            return self._parse_page(request, overrides, message.lists) if message.lists else request
        query, external_ids = self._build_query(
            message, self._parse_options(message), hashed_user_id, hashed_session_id, time
        )
        request = ParsedRequest(request_id, user_id, session_id, "request", message.model or None, query, external_ids)
        return request._replace(**_get_output_fields(message)) if message.fields or message.explain else request

    def _parse_page(self, page: ParsedRequest, page_preset: Preset, messages: list[Any]) -> ParsedRequest:
        """Return `page` with one request for each of `messages`, which inherit its fields."""
        requests = []
        for index, message in enumerate(messages):
            try:
                for name in (name for name in _PAGE_FIELDS if getattr(message, name) is not None):
                    raise UserError(f"{name} belongs to the whole page")
                preset = page_preset.merge_overrides(self.build_preset(message))
                request = page._replace(
                    request_id=parse_external_id(message.request_id, "request_id") or f"{page.request_id}-{index}",
                    scenario=message.scenario or page.scenario,
                    overrides=preset,
                )
                requests.append(request if request.scenario else self.apply_preset(request, preset))
            except UserError as error:
                raise UserError(f"lists[{index}]: {error}") from error
        if len({request.request_id for request in requests}) < len(requests):
            raise UserError("two lists have the same request_id, so their clicks could not be told apart")
        return page._replace(scenario=None, overrides=None, lists=tuple(requests))

    def build_preset(self, message: Any) -> Preset:
        """Return the fields and options that are set in `message`, an instance of `list_type`."""
        fields = {
            name: value for name in RequestFields.__struct_fields__ if (value := getattr(message, name)) is not None
        }
        return Preset(fields, self._parse_options(message))

    def _parse_options(self, message: Any) -> dict[Option[Any], Any]:
        if message.context:
            check_nesting(message.context, MAX_ARRAY_LENGTH)
        options: dict[Option[Any], Any] = {}
        values = self._get_option_values(message)
        if values.count(None) == len(values):
            return options
        for option, value in zip(self.options, values, strict=True):
            if value is not None:
                options[option] = self._parse_option(option, value)
        return options

    def _parse_option(self, option: Option[Any], value: Any) -> Any:
        """Return the parsed `value`. Equal short values share one object, which lets stages evaluate them together."""
        if isinstance(value, dict | list):
            check_nesting(value, MAX_ARRAY_LENGTH)
        if value in ([], {}):
            return None
        if len(encoded_value := msgspec.json.encode(value)) > MAX_CACHED_OPTION_BYTES:
            return option.parse(value)
        return self._parse_option_cached(option, encoded_value, value)

    def apply_preset(self, request: ParsedRequest, preset: Preset, arm: str | None = None) -> ParsedRequest:
        """Return `request` with its ids and time unchanged, and all other fields taken from `preset`."""
        message, visitor_query = RequestFields(**preset.fields), request.query
        query, external_ids = self._build_query(
            message, preset.options, visitor_query.user, visitor_query.session, visitor_query.time
        )
        return request._replace(
            model=message.model or None,
            query=query,
            external_ids=external_ids,
            arm=arm,
            overrides=None,
            **_get_output_fields(message),
        )

    def _build_query(
        self,
        message: RequestFields,
        options: dict[Option[Any], Any],
        hashed_user_id: int,
        hashed_session_id: int,
        time: int | None,
    ) -> tuple[Query, dict[int, str]]:
        """Return the query, and the external ids of the items in `message` by hashed id."""
        external_ids: dict[int, str] = {}
        if message.only_candidates and message.candidates is None:
            raise UserError("only_candidates needs candidates")
        candidates = (
            list(dict.fromkeys(_hash_item_ids(message.candidates, "candidates", external_ids)))
            if message.candidates
            else ()
        )
        strategy = message.strategy or "next"
        if strategy in ("similar", "together") and not message.anchors:
            raise UserError(f"the strategy {strategy} needs anchors")
        search = None
        if message.query and message.query.strip():
            search = parse_search_text(message.query, self._stem, self._stop_words)
        is_search = search is not None or bool(message.only_candidates)
        allow_seen = strategy in ("again", "trending", "new") or (
            is_search if message.allow_seen is None else message.allow_seen
        )
        query = Query(
            user=hashed_user_id,
            session=hashed_session_id,
            time=time,
            n=message.n or (max(len(candidates), 1) if message.only_candidates else DEFAULT_RESULT_COUNT),
            strategy=strategy,
            context=message.context or {},
            recent=_hash_item_ids(message.recent, "recent", external_ids) if message.recent else (),
            anchors=list(dict.fromkeys(_hash_item_ids(message.anchors, "anchors", external_ids)))
            if message.anchors
            else (),
            search=search,
            candidates=candidates,
            only_candidates=bool(message.only_candidates),
            allow_seen=allow_seen if isinstance(allow_seen, bool) else self._hash_event_types(allow_seen),
            item_traces={item_id: ItemTrace() for item_id in _hash_item_ids(message.explain, "explain", external_ids)}
            if isinstance(message.explain, list)
            else {},
            options={option: value for option, value in options.items() if value is not None} if options else {},
        )
        return query, external_ids

    def _hash_event_types(self, names: list[str]) -> frozenset[int]:
        types = (resolve_event_type(normalise_event_type(name), self._type_weights) for name in names)
        return frozenset(map(hash_event_type, (*names, *types)))


def _get_output_fields(message: RequestFields) -> dict[str, Any]:
    """Return the fields of a `ParsedRequest` that select what its result contains."""
    return {"fields": tuple(dict.fromkeys(message.fields or ())), "should_explain_result": message.explain is True}


def _hash_item_ids(raw_ids: list[Any], field_name: str, external_ids: dict[int, str]) -> list[int]:
    """Return the hashed ids of the non-empty `raw_ids`, and add their external ids to `external_ids`."""
    hashed_ids = []
    for raw_id in raw_ids:
        if external_id := parse_external_id(raw_id, field_name):
            hashed_ids.append(hashed_id := hash_item_id(external_id))
            external_ids[hashed_id] = external_id
    return hashed_ids


def generate_request_id() -> str:
    return _RANDOM.getrandbits(128).to_bytes(16).hex()


def build_click_request(click: Event) -> ParsedRequest:
    """Return the request for the result that follows `click`."""
    visitor_query = Query(
        user=hash_user_id(click.user_id), session=hash_session_id(click.session_id), time=click.timestamp
    )
    overrides = Preset({"context": click.context} if click.context else {}, {})
    return ParsedRequest(
        generate_request_id(), click.user_id, click.session_id, "click", None, visitor_query, {}, overrides=overrides
    )


def build_error_result(record: bytes | None, reason: str) -> EncodedResult:
    """Return the error result for the invalid request `record`.

    The result echoes the ids that can still be read, so that the caller can match it to the request.
    """
    try:
        raw_fields = msgspec.json.decode(record or b"", type=dict[str, msgspec.Raw])
    except Exception:
        raw_fields = {}

    def read_id(field_name: str) -> str | None:
        try:
            raw_value = raw_fields.get(field_name, b"null")
            return (
                parse_external_id(msgspec.json.decode(raw_value, type=str | int | float | None), field_name)
                if len(raw_value) < 8 * MAX_ID_LENGTH
                else None
            )
        except Exception:
            return None

    return EncodedResult(
        read_id("request_id") or generate_request_id(),
        read_id("user_id"),
        read_id("session_id"),
        "request",
        None,
        error=reason,
    )
