import numpy as np

from swingstream.models.core.ragged import Ragged
from swingstream.models.core.records import NEIGHBOUR
from swingstream.models.graph.popularity import SKETCH_WIDTH
from swingstream.models.graph.rows import SimilarityRows
from swingstream.models.store.item_table import ItemMetadata, ItemTable
from swingstream.models.store.neighbour_lists import COCLICK, MIN_NEIGHBOURS_TO_CHECK, SWING


def load_items(item_table, ids, length=100):
    """Load `ids` into `cache`, each with `length` neighbours that are the item itself, and return their indices."""
    item_indices = item_table.assign_indices(ids)
    neighbours = np.ones(len(ids) * length, NEIGHBOUR)
    neighbours["item"] = ids.repeat(length)
    lists = Ragged(neighbours, length * np.arange(len(ids) + 1))
    item_table.put_metadata(item_indices, ItemMetadata(ids > 0, ids > 0, ids < 0, ids, ids))
    item_table.put_rows(
        item_indices,
        SimilarityRows(
            lists,
            lists,
            lists.filter_values(lists.compute_column_indices() < 0),
            np.zeros((len(ids), SKETCH_WIDTH), np.int64),
            ids,
        ),
    )
    return item_indices


def test_invalidated_items_release_neighbour_storage():
    item_table = ItemTable()
    for start in range(1, 20_000, 100):
        item_table.limit_memory()
        ids = np.arange(start, start + 100)
        item_indices = load_items(item_table, ids)
        assert item_table.get_neighbours(item_indices[-1], SWING)["item"].tolist() == [ids[-1]] * 100
        assert item_table.neighbour_lists.columns.spans["stop"][item_indices].max() < 1.2 * MIN_NEIGHBOURS_TO_CHECK
        item_table.invalidate_items(ids)


def test_cache_evicts_only_when_full_and_allows_one_oversized_batch():
    item_table = ItemTable(max_items=20_000, max_neighbours=1_000_000)
    item_indices = load_items(item_table, np.arange(1, 3001))
    item_table.limit_memory()
    assert item_table.neighbour_lists.is_loaded[item_indices].all()
    item_indices = load_items(item_table, np.arange(1, 40_001), 20)
    assert [item_table.get_neighbours(item_index, SWING)["item"][-1] for item_index in item_indices[::9999]] == list(
        range(1, 40_001, 9999)
    )
    item_table.limit_memory()
    assert not len(item_table.item_ids) and not item_table.neighbour_lists.is_loaded.any()


def test_full_cache_keeps_most_rows_without_corruption():
    item_table, rng, used_capacities = ItemTable(max_items=20_000, max_neighbours=100_000), np.random.default_rng(0), []
    for _ in range(600):
        item_table.limit_memory()
        for size in rng.choice([3, 20, 300], 2, p=[0.6, 0.39, 0.01]):
            load_items(item_table, rng.choice(np.arange(1, 5000), size, replace=False), rng.integers(30, 60))
        item_table.invalidate_rows(rng.integers(1, 5000, 3))
        item_indices = np.flatnonzero(item_table.neighbour_lists.is_loaded)
        for boundary_indices in (
            item_table.neighbour_lists.columns.spans["start"][item_indices, SWING],
            item_table.neighbour_lists.columns.spans["stop"][item_indices, COCLICK] - 1,
        ):
            assert (item_table.neighbour_lists.columns.item_indices[boundary_indices] == item_indices).all()
        used_capacities.append(item_table.neighbour_lists.row_capacities[item_indices].sum())
    assert 60_000 < np.median(used_capacities) < 100_000  # dropping all at once would keep half at best
    assert len(item_table.neighbour_lists.columns.scores) <= 400_000 and item_table.has_metadata.sum() == len(
        item_table.item_ids
    )
