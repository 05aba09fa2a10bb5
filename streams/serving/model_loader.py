"""Loads and caches models. The active model is replaced between batches, and only by one that has loaded."""

import logging
import time
from threading import Lock, Thread
from typing import NamedTuple

from cachetools import LRUCache, TTLCache, cached

from ...models.ranking.config import extract_pipeline_settings
from ...models.ranking.ranker import Ranker, choose_device
from .. import metrics
from ..config import Settings
from ..monitoring.health import HealthReporter
from ..registry import RETAINED_VERSION_COUNT, ModelError, ModelRegistry
from ..schema.messages import RECALL_ORDER

log = logging.getLogger(__name__)

RELOAD_INTERVAL_SECONDS = 0.5
MAX_CACHED_BYTES = 1_000_000_000  # the active model stays loaded regardless of this limit
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 2.0, 30.0  # before a failed model is retried; doubles each time
REQUESTED_VERSION_TTL_SECONDS = 120.0  # how long the heartbeat lists a version that a request named


class ModelFailure(NamedTuple):
    """The last failure of a model version, and the monotonic time of its next retry."""

    reason: str
    backoff_seconds: float
    retry_at: float


def _estimate_bytes(ranker: Ranker) -> int:
    """Estimate the memory of `ranker`: its weights, vocabularies, match pool and per-item vectors."""
    return 4 * sum(tensor.nbytes for tensor in ranker.model.state_dict().values())


class ModelLoader:
    """Provides the active model and requested versions. A background thread polls the registry for changes."""

    def __init__(self, settings: Settings) -> None:
        self._registry = ModelRegistry(settings.dir)
        self.device = choose_device(settings.device).type
        self._load_ranker_cached = cached(LRUCache(MAX_CACHED_BYTES, _estimate_bytes), lock=Lock())(self._load_ranker)
        self._settings = settings
        self._failures: dict[str, ModelFailure] = {}
        self._load_errors = TTLCache[str, str](RETAINED_VERSION_COUNT, INITIAL_BACKOFF_SECONDS)
        self._last_requested_at: dict[str, float] = {}
        self._target_version = RECALL_ORDER
        self._registry_error: str | None = None
        self.active_model: tuple[str, Ranker | None] = RECALL_ORDER, None
        self.reload_active_model()
        Thread(target=self._run_reload_loop, daemon=True).start()

    def _load_ranker(self, version: str, device: str) -> Ranker:
        ranker = self._registry.load_model(version, device, self._settings)
        current_settings = extract_pipeline_settings(self._settings)
        if mismatched_settings := [
            name for name, value in ranker.config.settings.items() if current_settings.get(name, value) != value
        ]:
            log.warning("%s was trained with another --%s", version, ", --".join(mismatched_settings).replace("_", "-"))
        try:
            _ = ranker.engine  # built here, so that no request waits for it
        except RuntimeError as error:
            raise ModelError(f"model {version} can't be loaded: {error}") from error
        return ranker

    def get_model(self, version: str | None) -> tuple[str, Ranker | None]:
        """Return the version and ranker for `version`, or the active model if it is None.

        Raise `ModelError` if `version` can't be loaded.
        """
        if version is None:
            return self.active_model
        if reason := self._load_errors.get(version):
            raise ModelError(reason)
        try:
            model = self._get_or_load_model(version)
        except ModelError as error:
            if version in self._registry.list_versions():  # otherwise every request would read the damaged file again
                self._load_errors[version] = str(error)
            raise
        self._last_requested_at[version] = time.monotonic()
        return model

    def _get_or_load_model(self, version: str) -> tuple[str, Ranker | None]:
        if version == self.active_model[0]:
            return self.active_model
        return version, None if version == RECALL_ORDER else self._load_ranker_cached(version, self.device)

    def reload_active_model(self) -> None:
        """Activate the latest served version that loads, or else recall order."""
        served_versions = [RECALL_ORDER, *self._registry.list_served_versions()]
        for version in reversed(served_versions):
            failure = self._failures.get(version)
            if failure and time.monotonic() < failure.retry_at:
                continue
            try:
                model = self._get_or_load_model(version)
            except ModelError as error:
                self._record_failure(version, error)
                continue
            if version != self.active_model[0]:
                log.info("ranking with %s", version)
            self.active_model = model
            break
        self._target_version = served_versions[-1]

    def _run_reload_loop(self) -> None:
        while True:
            time.sleep(RELOAD_INTERVAL_SECONDS)
            try:
                self.reload_active_model()
                self._registry_error = None
            except Exception as error:
                self._registry_error = f"the models can't be read: {error}"

    def report_health(self, health: HealthReporter) -> None:
        """Report the active model, the recently requested versions and any model fault to `health`."""
        cutoff_time = time.monotonic() - REQUESTED_VERSION_TTL_SECONDS
        health.details["model"] = self.active_model[0]
        health.details["requested"] = [
            version for version, requested_at in self._last_requested_at.copy().items() if requested_at > cutoff_time
        ]
        failure = self._failures.get(self._target_version)
        fault = self._registry_error
        if failure and self.active_model[0] != self._target_version:
            fault = f"{self.active_model[0]} ranks in place of {self._target_version}: {failure.reason}"
        health.faults["model"] = fault

    def handle_inference_error(self, version: str, error: Exception) -> None:
        """Deactivate `version`, which raised `error` on a batch that succeeded in recall order."""
        self._record_failure(version, error)
        self._load_ranker_cached.cache_clear()  # the retry reloads the model from its file
        if version == self.active_model[0]:
            self.active_model = RECALL_ORDER, None

    def _record_failure(self, version: str, error: Exception) -> None:
        metrics.MODEL_ERRORS.inc()
        if self.device == "cuda" and "cuda" in str(error).lower():
            log.error("the GPU failed, so models move to the CPU: %s", error)
            self.device = "cpu"
            return
        previous_failure = self._failures.get(version)
        backoff_seconds = (
            min(2 * previous_failure.backoff_seconds, MAX_BACKOFF_SECONDS)
            if previous_failure
            else INITIAL_BACKOFF_SECONDS
        )
        self._failures[version] = ModelFailure(str(error), backoff_seconds, time.monotonic() + backoff_seconds)
        log.error(
            "%s is out of service in this process, and is tried again in %d s: %s", version, backoff_seconds, error
        )
