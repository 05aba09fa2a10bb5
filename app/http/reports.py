"""The route that reports on a scenario's experiments."""

import asyncio
from contextlib import suppress
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...batch.experiments.report import REPORT_PARAMETERS, NotFoundError, ReportQuery, build_report
from ...streams.state.client.redis_state import RedisState
from ...streams.state.client.retry import TRANSIENT_ERRORS
from ...streams.state.scenarios import read_revisions
from ...streams.state.statistics.heartbeats import read_heartbeats
from .routes import build_json_response, get_required_id


class ReportRoutes:
    """The handler of `/v1/report`."""

    def __init__(self, state: RedisState) -> None:
        self._state = state
        self._report_lock = asyncio.Lock()  # a report uses every core

    def get_routes(self) -> list[Route]:
        return [Route("/v1/report", self.get_report)]

    async def get_report(self, request: Request) -> Response:
        optional_values = map(request.query_params.get, REPORT_PARAMETERS[1:])
        query = ReportQuery(get_required_id(request, "scenario"), *optional_values)
        async with self._report_lock:
            return build_json_response(await run_in_threadpool(self._build_report, query))

    def _build_report(self, query: ReportQuery) -> dict[str, Any]:
        recent_revisions, warnings = [], []
        with suppress(*TRANSIENT_ERRORS):  # the report can be computed without Redis
            recent_revisions = read_revisions(self._state, query.scenario)
            if not any(
                heartbeat["alive"] and heartbeat.get("archiving") for heartbeat in read_heartbeats(self._state).values()
            ):
                warnings.append("No `train --every` role is keeping the history, so the latest traffic is missing.")
        try:
            report = build_report(self._state.settings, query, recent_revisions)
        except NotFoundError as error:
            raise HTTPException(404, str(error)) from error
        return report | {"warnings": report["warnings"] + warnings}
