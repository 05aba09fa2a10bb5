"""Jobs over a whole log: reading, Swing, backfill, training and evaluation."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .local_recommender import LocalRecommender

__all__ = ["LocalRecommender"]


def __getattr__(name: str) -> Any:
    """Import `LocalRecommender` on first use, so that the other jobs don't load PyTorch."""
    if name not in __all__:
        raise AttributeError(name)
    from .local_recommender import LocalRecommender

    return LocalRecommender
