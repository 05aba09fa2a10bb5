"""Replays test cases under each arm of some scenarios, to show what their rules cost."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...models.catalogue.attribute_columns import PRICE_COLUMN
from ...models.core.hashing import NO_ID
from ...models.core.jit import Array
from ...models.core.ragged import Ragged
from ...models.errors import UserError
from ...models.executor.anchor_binding import refers_to_anchor
from ...models.executor.pipeline import Pipeline
from ...models.pipeline.user_context import UserContextReader
from ...models.query import Query
from ...models.ranking.ranker import Ranker
from ...models.store.base import FeatureStore
from ...streams.config import Settings
from ...streams.schema.decode import format_rejection_reason
from ...streams.schema.messages import RECALL_ORDER
from ...streams.schema.requests import Preset, RequestParser
from ...streams.schema.scenario import Scenario, validate_scenario
from ...streams.schema.scenario_record import ScenarioRecord
from ..training.replay_examples import ExampleBatch

log = logging.getLogger(__name__)


class ReplayedArm(NamedTuple):
    """An arm of a scenario, with the query that its fields give. Without a scenario, it is the plain request."""

    scenario: str | None
    arm: str | None
    template: Query
    uses_model: bool = True
    needs_anchor: bool = False  # if True, each case's previous item is the anchor, as on that item's page


class ArmResult(NamedTuple):
    """The lists that one arm gave, and the mean price of those of their items that have one."""

    lists: Ragged
    mean_price: float | None


def parse_arms(bodies: Mapping[str, dict[str, Any]], settings: Settings, k: int, allow_seen: bool) -> list[ReplayedArm]:
    """Return the plain request, then each arm of the scenarios `bodies`. `k` and `allow_seen` are the defaults."""
    if not bodies:
        raise UserError("the --scenario file has no scenarios")
    parser = RequestParser(settings)
    defaults = Preset({"n": k, "anchors": ["any"]} | ({"allow_seen": True} if allow_seen else {}), {})
    arms = [ReplayedArm(None, None, Query(n=k, allow_seen=allow_seen))]
    for name, body in bodies.items():
        try:
            validate_scenario(name, body, parser)
        except ValueError as error:
            raise UserError(f"scenario {name}: {format_rejection_reason(error)}") from error
        for arm in Scenario(ScenarioRecord(name, 0, body), parser).arms.values():
            fields = arm.preset.fields
            if fields.get("only_candidates") and "candidates" not in fields:
                raise UserError(f"scenario {name} has only_candidates, but a log has no candidates to replay")
            request = parser.apply_preset(parser.parse_request(b"{}"), defaults.merge_overrides(arm.preset))
            template = request.query if "anchors" in fields else replace(request.query, anchors=())
            needs_anchor = not template.anchors and (
                template.strategy in ("similar", "together") or refers_to_anchor(template)
            )
            arms.append(ReplayedArm(name, arm.name, template, request.model != RECALL_ORDER, needs_anchor))
    return arms


def replay_arms(
    arms: Sequence[ReplayedArm],
    batches: Iterable[ExampleBatch],
    store: FeatureStore,
    ranker: Ranker,
    settings: Settings,
) -> list[ArmResult]:
    """Rank every case of `batches`, which advance `store`, under every arm."""
    pipeline, context_reader = Pipeline(store, settings), UserContextReader(settings)
    lists: list[list[Array]] = [[] for _ in arms]
    price_totals = np.zeros((len(arms), 2))  # the sum and the count
    for batch in batches:
        histories = context_reader.read_context(store, batch.queries, True).history.lists()
        for arm_index, arm in enumerate(arms):
            queries = [_apply_arm(arm, query, history) for query, history in zip(batch.queries, histories, strict=True)]
            rankings = pipeline.recommend_batch(queries, ranker if arm.uses_model else None)
            lists[arm_index] += [ranking["item"].copy() for ranking in rankings]
            entries = store.entries(np.concatenate([ranking["item"] for ranking in rankings]))
            prices = PRICE_COLUMN.extract_values(entries.tolist()).get_first_values()
            price_totals[arm_index] += prices.sum(), len(prices)
    for arm in arms:
        for warning in pipeline.collect_warnings(
            replace(arm.template, anchors=arm.template.anchors or [NO_ID] * arm.needs_anchor)
        ):
            log.warning("scenario %s: %s", arm.scenario, warning)
    return [
        ArmResult(Ragged.of(arm_lists, np.int64), total / count if count else None)
        for arm_lists, (total, count) in zip(lists, price_totals.tolist(), strict=True)
    ]


def _apply_arm(arm: ReplayedArm, case: Query, history: Array) -> Query:
    return replace(
        arm.template,
        user=case.user,
        session=case.session,
        time=case.time,
        context={**arm.template.context, **case.context},
        anchors=history["item"][:1].tolist() if arm.needs_anchor else arm.template.anchors,
        is_replayed_click=True,
    )
