"""Process-wide tuning of threads and garbage collection."""

import gc
import os

from ...streams.config import Settings


def configure_process() -> None:
    """Apply the tuning that every command needs."""
    # PyTorch's idle threads otherwise busy-wait, which slows training tenfold on a shared machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and buffered Kafka records create many objects but little garbage, so collect rarely.
    gc.set_threshold(100_000)


def configure_role_process(role: str, settings: Settings) -> None:
    """Tune the process for `role`, and load the role's kernels so that its first batch does not wait for them."""
    from ...models.warmup import warm_up, warm_up_state

    if role in ("score", "serve"):
        import torch

        from ...models.ranking.ranker import choose_device
        from ...models.ranking.torch_engine import TORCH_THREAD_COUNTS
        from ...streams.system import configure_malloc_thresholds

        torch.set_num_threads(TORCH_THREAD_COUNTS[choose_device(settings.device).type])
        configure_malloc_thresholds()
        warm_up()
    elif role in ("ingest", "refresh"):
        warm_up_state()
    freeze_gc_objects()
    if role != "ingest":  # kafka-python leaves each fetch's buffer in a cycle, so few objects can hold much memory
        gc.set_threshold(2000)


def freeze_gc_objects() -> None:
    """Exclude existing objects from garbage collection: scanning imported modules delays work and process exit."""
    gc.freeze()
