"""A recommender for notebooks and scripts: the serving pipeline on a log in memory, without Kafka or Redis."""

import logging
import tempfile
from collections.abc import Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..models.errors import UserError
from ..models.executor.pipeline import Pipeline
from ..models.ranking.ranker import Ranker
from ..streams.config import Settings
from ..streams.schema.decode import format_rejection_reason
from ..streams.schema.messages import RECALL_ORDER, ResultMessage
from ..streams.schema.requests import ParsedRequest, RequestParser
from ..streams.serving.explanations import rank_requests
from ..streams.serving.item_lookup import ItemLookup
from ..streams.serving.pages import ServedResult, serve_pages
from ..streams.serving.result_builder import ResultBuilder
from .dataset import Dataset
from .readers.arrow_types import normalise_types
from .readers.events import read_events
from .readers.items import read_items
from .swing import PAIRS_SCHEMA, iter_pair_tables
from .training.plan import InsufficientDataError
from .training.promotion import select_trainable_events
from .training.train import train_model

log = logging.getLogger(__name__)

LOCAL_MODEL_VERSION = "dmr"


class LocalRecommender:
    """Fits on a log, and answers requests as the running system would at the end of that log.

    `settings` are those of the commands, such as `column={"item_id": "sku"}`. Durations are in milliseconds.
    """

    def __init__(self, **settings: Any) -> None:
        for name, value in settings.items():
            if isinstance(value, str) and isinstance(getattr(Settings, name, None), int | float):
                raise UserError(f"{name} must be a number, not {value!r}. Durations are in milliseconds")
        self._settings = Settings(**settings)
        self._parser = RequestParser(self._settings)
        self._fitted_log: _FittedLog | None = None
        self.training_report: dict[str, Any] | None = None

    def fit(self, events: Any, items: Any = None, *, train: bool = True) -> Self:
        """Read `events` and the catalogue `items`, and train DMR if `train` is true and the log is large enough.

        Each is a path, a pandas or Polars data frame, an Arrow table, or a list of dicts.
        """
        with tempfile.TemporaryDirectory() as directory:
            log_path = _to_path(events, Path(directory, "events"))
            tables = list(read_events(log_path, self._settings))
            items_path = None if items is None else _to_path(items, Path(directory, "items"))
            updates = read_items(items_path, self._settings, logs=[log_path]) if items_path else []
        dataset = select_trainable_events(Dataset.from_tables(tables, updates))
        if not len(dataset.times):
            raise UserError("the log has no events")
        ranker = self.training_report = None
        if train:
            try:
                ranker, self.training_report = train_model(dataset, self._settings)
            except InsufficientDataError as error:
                log.warning("results come in recall order, because %s", error)
        self._fitted_log = _FittedLog(dataset, ranker, self._settings)
        return self

    def recommend(self, **fields: Any) -> ResultMessage:
        """Return the result of a request with `fields`. Raise `UserError`, a `ValueError`, if it is invalid."""
        try:
            request = self._parser.parse_request(msgspec.json.encode(fields, enc_hook=_to_builtin))
        except msgspec.MsgspecError as error:
            raise UserError(format_rejection_reason(error)) from error
        if any(list_request.scenario for list_request in (request, *request.lists)):
            raise UserError("scenarios are stored by a running system: pass the scenario's fields instead")
        (result,) = serve_pages([request], list, self._get_fitted_log().serve_lists)
        return msgspec.json.decode(msgspec.json.encode(result), type=ResultMessage)

    def get_swing_pairs(self) -> pa.Table:
        """Return the `item_id`, `neighbour_id` and `score` of every Swing list."""
        fitted_log = self._get_fitted_log()
        tables = iter_pair_tables(fitted_log.interactions.iter_swing_lists(), fitted_log.external_ids)
        return pa.concat_tables([PAIRS_SCHEMA.empty_table(), *tables])

    def get_item_vectors(self) -> pa.Table:
        """Return the `item_id` and unit `vector` of each item that DMR has an embedding for."""
        fitted_log = self._get_fitted_log()
        if fitted_log.ranker is None:
            raise UserError("item vectors come from DMR, which was not trained")
        vectors = fitted_log.ranker.compute_item_vectors()
        external_ids = [fitted_log.external_ids[item_id] for item_id in fitted_log.ranker.vocabulary.items.tolist()]
        vector_column = pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel()), vectors.shape[1])
        return pa.table({"item_id": pa.array(external_ids, pa.string()), "vector": vector_column})

    def _get_fitted_log(self) -> _FittedLog:
        if self._fitted_log is None:
            raise UserError("call fit first")
        return self._fitted_log


class _FittedLog:
    """The state at the end of a log, with the whole catalogue applied."""

    def __init__(self, dataset: Dataset, ranker: Ranker | None, settings: Settings) -> None:
        self.ranker = ranker
        self.external_ids = dataset.collect_external_ids()
        self.interactions = dataset.build_interaction_index(settings)
        store = dataset.build_store(self.interactions, external_ids=self.external_ids)
        log_end = int(dataset.times.max()) + 1
        store.advance_to(max([log_end, *(update.version[0] + 1 for update in dataset.updates)]))
        store.traffic_time = log_end
        self._pipeline = Pipeline(store, settings)
        self._result_builder = ResultBuilder(self._pipeline, ItemLookup(store))

    def serve_lists(self, requests: Sequence[ParsedRequest]) -> list[ServedResult]:
        (request,) = requests = list(requests)
        if request.model not in (None, RECALL_ORDER, LOCAL_MODEL_VERSION):
            raise UserError(f"model must be {LOCAL_MODEL_VERSION} or {RECALL_ORDER}")
        ranker = None if request.model == RECALL_ORDER else self.ranker
        rankings = rank_requests(requests, partial(self._pipeline.recommend_batch, ranker=ranker))
        results = self._result_builder.build_results(requests, rankings, LOCAL_MODEL_VERSION, ranker)
        return list(map(ServedResult, results, rankings, strict=True))


def _to_path(data: Any, temporary_path: Path) -> str:
    """Return the path `data`, or write the table `data` to `temporary_path`, so that it is read as a file is."""
    if isinstance(data, str | PathLike):
        return str(data)
    try:
        table = pa.Table.from_struct_array(pa.array(data)) if isinstance(data, list) else pa.table(data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UserError(
            f"{temporary_path.name} can't be converted from {type(data).__name__} to Arrow: {error}"
        ) from error
    index_names = [name for name in table.column_names if name.startswith("__index")]
    pq.write_table(normalise_types(table.drop_columns(index_names)), temporary_path)
    return str(temporary_path)


def _to_builtin(value: Any) -> Any:
    """Convert the NumPy scalars and arrays that data frames give."""
    return np.asarray(value).tolist()
