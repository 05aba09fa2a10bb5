"""A table of everything in DMR that depends on one item only, which CPU inference reads instead of computing."""

from threading import Lock

import numpy as np
import torch

from ..core.hashmap import IdMap
from ..core.jit import Array
from ..core.ragged import grow_with_zeros
from .config import DMRConfig
from .dmr import DMR, compute_output_vectors, embed_items
from .fused_attention import exponentiate_doubled
from .layers import normalise_vectors

WIDTH, ATTENTION_WIDTH, (FIRST_HIDDEN, SECOND_HIDDEN) = DMRConfig.width, DMRConfig.attention_width, DMRConfig.hidden
# A candidate reads the fields up to `target`, and a behaviour those from `target` on.
ITEM_VECTORS = np.dtype(
    [
        ("output", np.float32, WIDTH),  # V′
        ("candidate_head", np.float32, FIRST_HIDDEN),  # its term in the head's first layer
        ("query", np.float32, ATTENTION_WIDTH),  # e^2q, of its query q in item-to-item attention
        ("target", np.float32, WIDTH),  # the normalised embedding
        ("history_head", np.float32, FIRST_HIDDEN),  # W·h. The head's term W·Σaₜhₜ is then Σaₜ(W·hₜ)
        ("keys", np.float32, 3 * ATTENTION_WIDTH),  # its terms in user-to-item and then in item-to-item attention
    ]
)
CANDIDATE_BYTES = ITEM_VECTORS["output"].itemsize * 3 + ITEM_VECTORS["query"].itemsize
MAX_ROWS_PER_EMBEDDING = 2  # an item gets a new row when its category changes


class ItemVectorTable:
    """Computes one ITEM_VECTORS record for each pair of an item and a category, when it is first read."""

    def __init__(self, model: DMR) -> None:
        self._model = model
        self._max_row_count = MAX_ROWS_PER_EMBEDDING * (model.config.items + model.config.terms + 1)
        self._lock = Lock()
        self._clear()

    def _clear(self) -> None:
        self._pair_map, self._rows = IdMap(), np.zeros(0, ITEM_VECTORS)

    def load_rows(self, items: Array, categories: Array) -> tuple[Array, Array]:
        """Return the table, and the row of each pair of `items` and `categories`, which are embedding indices."""
        pair_keys = items.astype(np.int64) << 32
        pair_keys += categories + 1
        with self._lock:
            if self._pair_map.size > self._max_row_count:
                self._clear()
            row_count = self._pair_map.size
            row_indices = self._pair_map.add_ids(pair_keys.ravel()).reshape(items.shape)
            if self._pair_map.size > row_count:
                new_keys = self._pair_map.ids[row_count:]
                self._rows = grow_with_zeros(self._rows, self._pair_map.size)
                self._compute_rows(row_count, *map(torch.from_numpy, (new_keys >> 32, (new_keys & 0xFFFFFFFF) - 1)))
            return self._rows, row_indices

    @torch.inference_mode()
    def _compute_rows(self, start: int, items: torch.Tensor, categories: torch.Tensor) -> None:
        model, rows = self._model, self._rows[start : start + len(items)]
        target = normalise_vectors(embed_items(model, items, categories))
        rows["output"] = compute_output_vectors(model, items, categories).numpy()
        rows["candidate_head"] = (
            model.head_target(target) + (items > 0)[:, None] * model.head_relevance.weight[:, -1]
        ).numpy()
        rows["query"] = exponentiate_doubled(model.pair_target(target).numpy())
        rows["target"] = target.numpy()
        rows["history_head"] = model.head_history(target).numpy()
        rows["keys"] = torch.cat([model.match_item(target), model.pair_item(target)], dim=1).numpy()
