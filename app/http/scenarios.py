"""The routes that store scenarios, and list their revisions and experiments."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...models.core.clock import get_wall_clock_ms
from ...models.errors import UserError
from ...streams.data_directory import DataDirectory
from ...streams.kafka import KafkaError
from ...streams.kafka.bounded_producer import BoundedProducer, OutgoingRecord
from ...streams.registry import ModelRegistry
from ...streams.schema.decode import validate_record_size
from ...streams.schema.experiments import build_revision, list_experiments, trim_revisions
from ...streams.schema.messages import RECALL_ORDER, FinishRequest, RestoreRequest, ServedListsRecord
from ...streams.schema.requests import RequestParser
from ...streams.schema.scenario import adopt_arm, validate_scenario
from ...streams.schema.scenario_record import ScenarioRecord
from ...streams.state.client.redis_state import RedisState
from ...streams.state.client.retry import TRANSIENT_ERRORS
from ...streams.state.recovery.checkpoint_store import CheckpointStore, require_intact_catalogue
from ...streams.state.scenarios import (
    UnknownOutcomeError,
    mark_records_sent,
    read_revisions,
    read_scenario,
    read_scenario_bodies,
    save_revision,
)
from .batcher import MicroBatcher
from .routes import build_json_response, convert_to_user_error, read_body

MAX_SCENARIOS = 1000
_EMPTY_RECORD = OutgoingRecord("lists", msgspec.json.encode(ServedListsRecord([])))

type ScenarioBody = dict[str, Any]


class ScenarioRoutes:
    """The handlers of `/v1/scenarios`."""

    def __init__(self, state: RedisState, batcher: MicroBatcher, producer: BoundedProducer) -> None:
        self._state, self._batcher, self._producer = state, batcher, producer
        self._parser = RequestParser(state.settings)
        self._registry = ModelRegistry(state.settings.dir)
        self._data_directory = DataDirectory(state.settings.dir)

    def get_routes(self) -> list[Route]:
        return [
            Route("/v1/scenarios", self.list_scenarios),
            Route("/v1/scenarios/{name}/revisions", self.list_revisions),
            Route("/v1/scenarios/{name}/experiments", self.list_experiments),
            Route("/v1/scenarios/{name}/finish", self.finish_experiment, methods=["POST"]),
            Route("/v1/scenarios/{name}/restore", self.restore_revision, methods=["POST"]),
            Route("/v1/scenarios/{name:path}", self.get_scenario),
            Route("/v1/scenarios/{name:path}", self.put_scenario, methods=["PUT"]),
            Route("/v1/scenarios/{name:path}", self.delete_scenario, methods=["DELETE"]),
        ]

    def list_scenarios(self, _: Request) -> Response:
        self._check_data_loss()
        return build_json_response({"scenarios": read_scenario_bodies(self._state)})

    def get_scenario(self, request: Request) -> Response:
        self._check_data_loss()
        name = request.path_params["name"]
        record = read_scenario(self._state, name)
        _require_body(name, record)
        assert record
        return _build_scenario_response(record)

    def list_revisions(self, request: Request) -> Response:
        revisions = [
            {"revision": str(record.time), "time": record.time, "scenario": record.body}
            for record in reversed(self._read_revisions(request.path_params["name"]))
        ]
        return build_json_response({"revisions": revisions})

    def list_experiments(self, request: Request) -> Response:
        experiments = list_experiments(self._read_revisions(request.path_params["name"]))
        return build_json_response({"experiments": [experiment.to_json_object() for experiment in experiments]})

    async def put_scenario(self, request: Request) -> Response:
        body = await _decode_body(request, ScenarioBody)
        if "check" in request.query_params:
            await run_in_threadpool(self._validate_body, request.path_params["name"], body)
            return build_json_response(body)
        return _build_scenario_response(await self._save_scenario(request, lambda _: body))

    async def delete_scenario(self, request: Request) -> Response:
        deleted_body: ScenarioBody = {}

        def delete_body(current: ScenarioRecord | None) -> None:
            nonlocal deleted_body
            deleted_body = _require_body(request.path_params["name"], current)

        await self._save_scenario(request, delete_body)
        return build_json_response(deleted_body)

    async def finish_experiment(self, request: Request) -> Response:
        arm = str((await _decode_body(request, FinishRequest)).arm)
        record = await self._save_scenario(
            request,
            lambda current: adopt_arm(_require_body(request.path_params["name"], current), arm, self._parser),
            arm,
        )
        return _build_scenario_response(record)

    async def restore_revision(self, request: Request) -> Response:
        name, revision = request.path_params["name"], str((await _decode_body(request, RestoreRequest)).revision)
        for record in await run_in_threadpool(self._read_revisions, name):
            if str(record.time) == revision.strip('"') and record.body is not None:
                return _build_scenario_response(await self._save_scenario(request, lambda _, body=record.body: body))
        raise HTTPException(404, f"the scenario {name!r} has no revision {revision[:80]!r} that can be restored")

    def _check_data_loss(self) -> None:
        require_intact_catalogue(CheckpointStore(self._state).detect_data_loss({}, self._data_directory))

    def _read_revisions(self, name: str) -> list[ScenarioRecord]:
        """Return the scenario's revisions, oldest first. The event archive suffices while Redis is unavailable."""
        records = [record for record in self._data_directory.read_scenarios() if record.name == name]
        with suppress(*TRANSIENT_ERRORS if records else ()):
            records += read_revisions(self._state, name)
        if not records:
            raise HTTPException(404, f"there is no scenario {name[:80]!r}")
        return trim_revisions(records)

    def _validate_body(self, name: str, body: ScenarioBody) -> None:
        with convert_to_user_error():
            validate_scenario(name, body, self._parser)
        if len(read_scenario_bodies(self._state).keys() | {name}) > MAX_SCENARIOS:
            raise UserError(f"there can be at most {MAX_SCENARIOS:,} scenarios")
        for version in ScenarioRecord(name, 0, body).models - {RECALL_ORDER}:
            self._registry.require_version(version)

    async def _save_scenario(
        self,
        request: Request,
        build_body: Callable[[ScenarioRecord | None], ScenarioBody | None],
        winner: str | None = None,
    ) -> ScenarioRecord:
        """Save `build_body(current revision)` as the next revision. A body of None deletes the scenario.

        The write to Redis alone decides the outcome: before it nothing has been stored, and after it nothing fails.
        """
        name = request.path_params["name"]

        def build_record(current: ScenarioRecord | None) -> ScenarioRecord:
            _check_preconditions(request, current)
            if (body := build_body(current)) is not None:
                self._validate_body(name, body)
            return build_revision(name, body, current, get_wall_clock_ms(), winner)

        await self._producer.send_records(_EMPTY_RECORD)  # refuses a save that Kafka could not make durable now
        await run_in_threadpool(self._check_data_loss)
        try:
            record = await run_in_threadpool(save_revision, self._state, name, build_record)
        except UnknownOutcomeError as error:
            raise HTTPException(
                504, "the connection to Redis failed during the save, so its outcome is unknown: read the scenario"
            ) from error
        await self._batcher.call_recommender(lambda recommender: recommender.scenarios.invalidate_scenario(name))
        with suppress(KafkaError, *TRANSIENT_ERRORS):  # the archiver then takes the record from Redis
            await self._producer.send_records(OutgoingRecord("scenarios", msgspec.json.encode(record)))
            await run_in_threadpool(mark_records_sent, self._state, [record])
        return record


async def _decode_body(request: Request, body_type: Any) -> Any:
    raw_body = await read_body(request)
    with convert_to_user_error():
        return msgspec.json.decode(validate_record_size(raw_body), type=body_type)


def _require_body(name: str, record: ScenarioRecord | None) -> ScenarioBody:
    if record is None or record.body is None:
        raise HTTPException(404, f"there is no scenario {name[:80]!r}")
    return record.body


def _build_scenario_response(record: ScenarioRecord) -> Response:
    response = build_json_response(record.body)
    response.headers.update({"ETag": f'"{record.time}"', "Cache-Control": "no-store"})
    return response


def _check_preconditions(request: Request, current: ScenarioRecord | None) -> None:
    """Raise HTTP 412 if `If-Match` or `If-None-Match` fails. A proxy that compresses may have made the tag weak."""
    revision = str(current.time) if current and current.body is not None else None
    for header, should_match in (("If-Match", True), ("If-None-Match", False)):
        if header in request.headers:
            tags = {tag.strip().removeprefix("W/").strip('"') for tag in request.headers[header].split(",")}
            if (revision is not None and not tags.isdisjoint({"*", revision})) != should_match:
                state = f"is at revision {revision}" if revision else "does not exist"
                raise HTTPException(412, f"{header} failed, because the scenario {state}: read it again")
