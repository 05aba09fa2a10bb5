"""Converts the rankings of the pipeline to result messages."""

from ...models.core.hashing import NO_ID
from ...models.core.jit import Array
from ...models.core.ragged import Ragged, to_id_array
from ...models.core.records import CANDIDATE
from ...models.executor.pipeline import Pipeline
from ...models.ranking.ranker import Ranker
from ..schema.messages import RECALL_ORDER, EncodedResult
from ..schema.requests import ParsedRequest
from .explanations import build_explanation
from .item_encoder import ItemEncoder
from .item_lookup import ItemLookup


class ResultBuilder:
    """Builds result messages with external ids, explanations and warnings."""

    def __init__(self, pipeline: Pipeline, item_lookup: ItemLookup) -> None:
        self._pipeline, self._item_lookup = pipeline, item_lookup
        self._item_encoder = ItemEncoder(pipeline.store, item_lookup, pipeline.stages.channel_names)

    def build_results(
        self, requests: list[ParsedRequest], rankings: list[Array], version: str, ranker: Ranker | None
    ) -> list[EncodedResult]:
        """`rankings` come from `ranker`, whose version is `version`."""
        results = []
        warnings_by_rules: dict[tuple[object, ...], list[str]] = {}
        for request, ranking in zip(requests, rankings, strict=True):
            if request.is_public:
                ranking["trigger"] = NO_ID
        encoded_rankings = self._item_encoder.encode_rankings(Ragged.of(rankings, CANDIDATE), requests)
        for request, items in zip(requests, encoded_rankings, strict=True):
            query = request.query
            result = request.build_result(
                version if ranker and ranker.supports_task(query.task) else RECALL_ORDER, items
            )
            results.append(result)
            if (query.options or request.fields) and not request.is_public:
                # The requests of one scenario share their option objects, and therefore their warnings.
                key = *map(id, query.options.values()), request.fields, bool(query.anchors)
                if key not in warnings_by_rules:
                    warnings_by_rules[key] = self._collect_warnings(request)
                result.warnings = warnings_by_rules[key] or None
            if query.item_traces:
                external_ids = self._item_lookup.get_external_ids(to_id_array(query.item_traces), [request])
                result.explain = list(map(build_explanation, external_ids, query.item_traces.values(), strict=True))
        return results

    def _collect_warnings(self, request: ParsedRequest) -> list[str]:
        has_attribute = self._pipeline.store.attribute_cache.has_attribute
        unknown_names = (name for name in request.fields if not has_attribute(name.casefold()))
        return self._pipeline.collect_warnings(request.query) + [
            f"fields: no item has {name!r}" for name in unknown_names
        ]
