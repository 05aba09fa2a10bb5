"""Trains and publishes a model: from the event archive if it passes the gate, or from a log unconditionally."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from filelock import Timeout

from ...models.core.clock import get_wall_clock_ms
from ...models.errors import UserError
from ...streams.config import Settings
from ...streams.registry import ModelError, ModelRegistry
from ...streams.schema.messages import RECALL_ORDER
from ..archive.archive import Archive
from ..dataset import Dataset
from . import gate

log = logging.getLogger(__name__)

MAX_EVENTS = 30_000_000  # bounds the memory of a training run
Outcome = Literal["published", "held", "refused", "skipped", "failed"]


class TrainingResult(NamedTuple):
    """The outcome of a training run, with a readable reason and the training report."""

    outcome: Outcome
    reason: str
    report: dict[str, Any]


@contextmanager
def _acquire_training_lock(registry: ModelRegistry) -> Iterator[None]:
    """Serialise training runs. Concurrent runs would double the memory, and be compared with an outdated model."""
    lock = registry.get_training_lock()
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.info("waiting for another training in this data directory to end")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def select_trainable_events(dataset: Dataset) -> Dataset:
    """Drop duplicate events, and events with a future timestamp.

    A future event would be held out and advance `trained_until`, so no event would count as new until that time.
    """
    past_mask = dataset.times <= get_wall_clock_ms()
    return (dataset if past_mask.all() else dataset.filter_events(past_mask)).deduplicate_events()


def train_on_log(dataset: Dataset, settings: Settings) -> TrainingResult:
    """Train on `dataset` and publish the model without the gate.

    Raises `InsufficientDataError` if the log is too small.
    """
    from .train import train_model

    registry = ModelRegistry(settings.dir)
    with _acquire_training_lock(registry):
        ranker, report = train_model(select_trainable_events(dataset), settings)
        registry.unpin_active_version()
        report["version"] = registry.publish_model(ranker, report)
    return TrainingResult("published", gate.describe_comparison(report, RECALL_ORDER), report)


def retrain_model(settings: Settings) -> TrainingResult:
    """Train on the event archive, and publish the model if it passes the gate."""
    from .plan import InsufficientDataError
    from .train import train_model

    archive = Archive(settings.dir)
    registry = ModelRegistry(settings.dir)
    with _acquire_training_lock(registry):
        dataset = archive.read_intact_files(
            lambda: Dataset.from_tables(archive.iter_events(limit=MAX_EVENTS), archive.read_updates())
        )
        dataset = select_trainable_events(dataset)
        champion = registry.get_active_version()
        champions = {}
        trained_until = 0
        if champion != RECALL_ORDER:
            try:
                champions[champion] = registry.load_model(champion, settings.device, settings)
                trained_until = next(
                    model_info["trained_until"]
                    for model_info in registry.describe_versions()
                    if model_info["version"] == champion
                )
            except ModelError as error:
                log.warning("the new model will be compared with recall order, because %s", error)
                champion = RECALL_ORDER
        try:
            ranker, report = train_model(dataset, settings, champions=champions, min_held_out_time=trained_until)
        except InsufficientDataError as error:
            return TrainingResult("skipped", str(error), {})
        if not gate.should_promote(report["comparisons"], champion):
            better_baseline = champion if report["comparisons"][champion]["verdict"] == "worse" else RECALL_ORDER
            return TrainingResult("refused", gate.describe_comparison(report, better_baseline), report)
        report["version"] = registry.publish_model(ranker, report)
        if registry.get_active_version() != report["version"]:
            reason = f"{report['version']} is stored, but {registry.get_active_version()} is pinned in service"
            return TrainingResult("held", reason, report)
        return TrainingResult("published", gate.describe_comparison(report, champion), report)


def retrain_and_report(settings: Settings, pipe: Any) -> None:
    """Run `retrain_model` and send its outcome and reason through `pipe`. This runs in the training process."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s train: %(message)s")
    try:
        outcome, reason, _ = retrain_model(settings)
    except UserError as error:
        outcome = "failed"
        reason = str(error)
    except OSError as error:
        outcome = "failed"
        reason = f"storage error in {settings.dir}: {error}"
    pipe.send((outcome, reason))
