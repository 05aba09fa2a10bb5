"""Trains DMR's user-to-item network with the auxiliary loss, which predicts the next behaviour."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from ..config import MAX_BEHAVIOURS
from ..core.hashmap import IdMap
from ..core.jit import Array
from ..core.ragged import get_column
from ..core.sorting import compute_stable_argsort
from ..graph.interaction_index import InteractionIndex
from ..pipeline.histories import extract_behaviours
from ..ranking.dmr import DMR, compute_output_vectors, compute_user_vector
from ..ranking.inputs import Behaviours, group_by_length, select_rows, truncate_behaviours
from ..ranking.layers import compute_dot_product
from ..ranking.ranker import Ranker
from .gradients import densify_gradients_before_step
from .schedule import choose_batch_size, compute_learning_rate_factor

NEGATIVE_COUNT = 1024
LEARNING_RATE = 8e-3
FINE_TUNE_LEARNING_RATE = 4e-3
MIN_EPOCHS, MAX_EPOCHS = 3, 6
FINE_TUNE_EPOCHS = 2
# A group of histories of similar length may contain this many padded behaviours per example of the batch.
PADDED_PER_EXAMPLE = 6
# Bounds training time regardless of the log's size. An example costs its behaviour count, plus EXAMPLE_COST for its
# negatives.
COST_BUDGET, EXAMPLE_COST = 80_000_000, 20
ID_DROPOUT = 0.02


class MatchTrainer:
    """Trains the user-to-item network. An example is an index into the histories' events."""

    def __init__(
        self, ranker: Ranker, interactions: InteractionIndex, categories: Array, random: np.random.Generator
    ) -> None:
        self._ranker = ranker
        self._interactions = interactions
        self._categories = categories
        self._random = random
        self._events = interactions.histories.events.values
        self._item_map = IdMap(interactions.item_ids)

    def select_examples(self, since: int, before: int, budget_share: float) -> tuple[Array, int]:
        """Return the latest examples in [`since`, `before`) that fit the budget, and the number of epochs.

        An example needs an earlier event in its history, and an embedding for its item.
        """
        interactions = self._interactions
        times = self._events["time"]
        history_starts = interactions.histories.events.offsets[interactions.event_visitors]
        has_embedding = self._ranker.get_item_indices(interactions.item_ids) > 0
        is_usable = (
            (times > times[history_starts])
            & (times >= since)
            & (times < before)
            & has_embedding[interactions.event_items]
        )
        indices = np.flatnonzero(is_usable)
        indices = indices[compute_stable_argsort(-times[indices])]
        cumulative_costs = (np.minimum(indices - history_starts[indices], MAX_BEHAVIOURS) + EXAMPLE_COST).cumsum()
        example_count = np.searchsorted(cumulative_costs, budget_share * COST_BUDGET / MIN_EPOCHS)
        return indices[:example_count], min(
            round(budget_share * COST_BUDGET / cumulative_costs[example_count - 1]), MAX_EPOCHS
        ) if example_count else 0

    def _encode_items(self, items: Array) -> tuple[Tensor, Tensor]:
        ranker = self._ranker
        categories = ranker.get_term_indices(self._categories[self._item_map.find_indices(items)])
        return ranker.to_tensor(ranker.get_item_indices(items)), ranker.to_tensor(categories)

    def compute_loss(self, examples: Array, negative_count: int = NEGATIVE_COUNT) -> Tensor:
        ranker = self._ranker
        events = self._events.take(examples)
        times = get_column(events, "time")
        histories = self._interactions.histories.get_histories(self._interactions.event_visitors[examples], times)
        history = extract_behaviours(histories, get_column(events, "session"), times)
        categories = self._categories[self._item_map.find_indices(history.values["item"])]
        encoded = ranker.encode_behaviours(history, categories, times, np.zeros((len(times), 0), np.int64))
        behaviours = Behaviours(*map(ranker.to_tensor, encoded))
        behaviours = behaviours._replace(items=drop_ids(behaviours.items, ID_DROPOUT))
        groups = list(group_by_length(history.lengths, PADDED_PER_EXAMPLE * len(times), min_length=2))
        vectors = [
            compute_user_vector(ranker.model, truncate_behaviours(select_rows(behaviours, rows), max_length)).vector
            for rows, max_length in groups
        ]
        targets = events["item"][np.concatenate([rows for rows, _ in groups])]
        vocabulary_ids = ranker.vocabulary.items
        negative_ids = (
            vocabulary_ids
            if len(vocabulary_ids) <= negative_count
            else vocabulary_ids[self._random.integers(len(vocabulary_ids), size=negative_count)]
        )
        encoded_items = self._encode_items(targets), self._encode_items(negative_ids)
        return compute_match_loss(ranker.model, torch.cat(vectors), *encoded_items, len(vocabulary_ids))

    def fit(
        self,
        examples: Array,
        epoch_count: int,
        parameters: Iterable[Tensor],
        learning_rate: float,
        report_progress: Callable[[float], None],
    ) -> None:
        if not len(examples):
            return
        batch_length = choose_batch_size(len(examples), batch_count=50, min_size=64, max_size=2048)
        batches = [
            batch
            for _ in range(epoch_count)
            for batch in np.array_split(self._random.permutation(examples), -(-len(examples) // batch_length))
        ]
        optimiser = torch.optim.Adam(parameters, learning_rate, fused=True)
        densify_gradients_before_step(optimiser)
        self._ranker.model.train()
        for step, batch in enumerate(batches):
            optimiser.param_groups[0]["lr"] = learning_rate * compute_learning_rate_factor(
                step, len(batches), flat_share=1 / 3
            )
            self._ranker.model.zero_grad()
            self.compute_loss(batch).backward()
            optimiser.step()
            report_progress(1 / len(batches))
        self._ranker.model.eval()
        self._ranker.reload_weights()

    def fine_tune_embeddings(
        self, new_examples: Array, old_examples: Array, report_progress: Callable[[float], None]
    ) -> None:
        """Train only the item embeddings on `new_examples`.

        A low learning rate and a sample of `old_examples` keep the embeddings compatible with the trained head.
        """
        model = self._ranker.model
        mixed_examples = np.concatenate([new_examples, self._random.permutation(old_examples)[: len(new_examples)]])
        tables = [model.item.weight, model.output.weight]
        model.requires_grad_(False)
        self.fit(
            mixed_examples,
            FINE_TUNE_EPOCHS,
            [table.requires_grad_() for table in tables],
            FINE_TUNE_LEARNING_RATE,
            report_progress,
        )
        model.requires_grad_()


def drop_ids(items: Tensor, probability: float) -> Tensor:
    """Replace item indices with 0 (unknown) at random, to simulate items that are new at serving time."""
    return items.masked_fill(torch.rand(items.shape, device=items.device) < probability, 0)


def compute_match_loss(
    model: DMR, vectors: Tensor, targets: tuple[Tensor, Tensor], negatives: tuple[Tensor, Tensor], vocabulary_size: int
) -> Tensor:
    """Return the sampled softmax loss of user `vectors`, with `negatives` drawn from `vocabulary_size` items."""
    example_count = len(vectors)
    outputs = compute_output_vectors(model, *(torch.cat(pair) for pair in zip(targets, negatives, strict=True)))
    vectors = vectors * model.config.sharpness
    positive_logits = compute_dot_product(vectors, outputs[:example_count])
    # Cosines are bounded, so the exponentials cannot overflow and need no maximum subtraction.
    negative_exp_sum = (vectors @ outputs[example_count:].T).exp_().sum(dim=-1) * (vocabulary_size / len(negatives[0]))
    return ((negative_exp_sum + positive_logits.exp()).log() - positive_logits).mean()
