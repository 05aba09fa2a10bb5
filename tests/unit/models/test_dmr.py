import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from reference_dmr import compute_reference_scores, create_random_ranker, generate_random_inputs

from swingstream.models.ranking.cpu_engine import CpuEngine
from swingstream.models.ranking.dmr import compute_output_vectors
from swingstream.models.ranking.fused_attention import compute_pair_scores, compute_pair_scores_unfused
from swingstream.models.ranking.inputs import Behaviours, Candidates, select_rows
from swingstream.models.ranking.torch_engine import TorchEngine
from swingstream.models.recall.embedding import EMBEDDING_DEPTH

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
HALF_PRECISION_TOLERANCE = {"atol": 0.002, "rtol": 0}
CONFIGS = [
    {},
    {"context_features": ("city",), "item_features": ("price",)},
    {"without": ("user-to-item",)},
    {"without": ("item-to-item",)},
]


def compute_serving_scores(ranker, behaviours, candidates):
    return ranker.engine.score_candidates(ranker.engine.encode_user(behaviours), candidates)


@torch.no_grad()
def compute_training_scores(ranker, behaviours, candidates):
    inputs = Behaviours(*map(ranker.to_tensor, behaviours)), Candidates(*map(ranker.to_tensor, candidates))
    return ranker.model(*inputs).float().numpy()


@pytest.fixture(scope="module")
def ranker():
    return create_random_ranker(item_count=5000)


def test_scores_equal_reference_implementation(ranker):
    inputs = generate_random_inputs(ranker, [50, 7, 1, 0], 30)
    np.testing.assert_allclose(
        compute_serving_scores(ranker, *inputs), compute_reference_scores(ranker, *inputs), atol=1e-5
    )


@pytest.mark.parametrize("config", CONFIGS)
def test_serving_scores_equal_training_scores(config):
    ranker = create_random_ranker(5000, **config)
    inputs = generate_random_inputs(ranker, [50, 7, 1, 0], 30)
    np.testing.assert_allclose(
        compute_serving_scores(ranker, *inputs), compute_training_scores(ranker, *inputs), atol=1e-5
    )


def test_score_is_independent_of_batch_and_padding(ranker):
    lengths = [3, 50, 0, 12] * 6
    behaviours, candidates = generate_random_inputs(ranker, lengths, 20)
    batch_scores = compute_serving_scores(ranker, behaviours, candidates)
    for index, length in enumerate(lengths[:4]):
        row = select_rows(behaviours, [index])
        row = type(row)(*(column[:, : max(length, 1)] for column in row[:-1]), row.context)
        single_score = compute_serving_scores(
            ranker, row, select_rows(candidates, (slice(index, index + 1), slice(5, 6)))
        )
        assert single_score.item() == pytest.approx(batch_scores[index, 5], abs=1e-5)


def test_fused_attention_gradients_equal_unfused():
    torch.manual_seed(0)
    inputs = [(3 * torch.randn(shape)).requires_grad_() for shape in ((3, 6, 16), (3, 16, 41), (16,))]
    present, upstream = torch.rand(3, 6) < 0.7, torch.randn(3, 6, 41)
    fused, unfused = (
        torch.autograd.grad(implementation(*inputs, present), inputs, upstream)
        for implementation in (compute_pair_scores, compute_pair_scores_unfused)
    )
    torch.testing.assert_close(fused, unfused, atol=1e-3, rtol=1e-4)


@torch.no_grad()
def test_embedding_search_finds_exact_nearest_items(ranker):
    user = ranker.engine.encode_user(generate_random_inputs(ranker, [4, 9, 0], 1)[0])
    nearest = ranker.find_nearest_items(user, np.array([True, True, False]), EMBEDDING_DEPTH)
    rows = torch.arange(1, 5001)
    products = torch.from_numpy(user.vector) @ compute_output_vectors(ranker.model, rows, torch.zeros_like(rows)).T
    assert nearest.tolist() == (products.topk(EMBEDDING_DEPTH).indices[:2] + 1).tolist()
    # A GPU searches in half precision.
    half_products = (
        torch.from_numpy(user.vector).half()
        @ compute_output_vectors(ranker.model, rows, torch.zeros_like(rows)).half().T
    )
    assert np.mean(list(map(np.isin, (half_products.topk(EMBEDDING_DEPTH).indices + 1).numpy(), nearest))) > 0.98


def test_half_precision_agrees_with_full_precision(ranker):
    inputs = generate_random_inputs(ranker, [50, 7, 1, 0], 200)
    with torch.autocast("cpu", torch.float16):
        half_scores = compute_training_scores(ranker, *inputs)
    np.testing.assert_allclose(half_scores, compute_serving_scores(ranker, *inputs), **HALF_PRECISION_TOLERANCE)
    assert np.abs(half_scores - compute_training_scores(ranker, *inputs)).max() > 1e-5


@pytest.mark.parametrize("config", CONFIGS)
def test_torch_engine_on_cpu_device_agrees_with_cpu_engine(config, monkeypatch):
    monkeypatch.setattr("swingstream.models.ranking.torch_engine.CHUNK_CANDIDATES", 100)
    ranker = create_random_ranker(500, **config)
    engine, cpu_engine = (
        engine_class(ranker.model, np.arange(1, 501), np.zeros(500, np.int64))
        for engine_class in (TorchEngine, CpuEngine)
    )
    behaviours, candidates = generate_random_inputs(ranker, [50, 7, 1, 0, 3], 50)
    actual_user, expected_user = engine.encode_user(behaviours), cpu_engine.encode_user(behaviours)
    np.testing.assert_allclose(
        engine.score_candidates(actual_user, candidates),
        cpu_engine.score_candidates(expected_user, candidates),
        **HALF_PRECISION_TOLERANCE,
    )
    np.testing.assert_allclose(engine.get_attention(actual_user), expected_user.attention, **HALF_PRECISION_TOLERANCE)
    active = np.array([True, True, True, False, True])
    actual, expected = (
        engine.find_nearest(actual_user, active, 50, 1),
        cpu_engine.find_nearest(expected_user, active, 50, 1),
    )
    assert np.mean(list(map(np.isin, actual, expected))) > 0.98


def test_scores_stay_correct_when_item_vector_table_is_cleared():
    ranker = create_random_ranker(20)
    for _ in range(8):  # random categories give each item many rows
        inputs = generate_random_inputs(ranker, [50, 7], 100)
        np.testing.assert_allclose(
            compute_serving_scores(ranker, *inputs), compute_training_scores(ranker, *inputs), atol=1e-5
        )


@needs_gpu
@pytest.mark.parametrize("config", CONFIGS)
def test_gpu_scores_equal_cpu_scores_across_batch_shapes(config):
    cpu_ranker, gpu_ranker = (create_random_ranker(5000, device, **config) for device in ("cpu", "cuda"))
    for batch_size, width in ((4, 200), (3, 200), (1, 50), (700, 200), (4, 200), (40, 2000)):
        inputs = generate_random_inputs(cpu_ranker, np.resize([50, 7, 1, 0], batch_size).tolist(), width)
        np.testing.assert_allclose(
            compute_serving_scores(gpu_ranker, *inputs),
            compute_serving_scores(cpu_ranker, *inputs),
            **HALF_PRECISION_TOLERANCE,
        )


@needs_gpu
def test_gpu_nearest_items_match_cpu(ranker):
    behaviours, active = generate_random_inputs(ranker, [50, 7, 1, 0] * 4, 1)[0], np.arange(16) % 4 < 3
    actual, expected = (
        device_ranker.find_nearest_items(device_ranker.engine.encode_user(behaviours), active, EMBEDDING_DEPTH)
        for device_ranker in (create_random_ranker(5000, "cuda"), ranker)
    )
    assert actual.shape == expected.shape and np.mean(list(map(np.isin, actual, expected))) > 0.99


@needs_gpu
def test_model_loads_during_cuda_graph_capture(ranker):
    gpu_ranker = create_random_ranker(5000, "cuda")
    batches = [generate_random_inputs(ranker, [50] * 3, width) for width in range(50, 2000, 25)]  # over MAX_GRAPHS
    with ThreadPoolExecutor(1) as executor:
        loaded_rankers = executor.map(
            lambda item_count: create_random_ranker(item_count, "cuda"), range(20_000, 20_020)
        )
        for inputs in batches * 2:
            np.testing.assert_allclose(
                compute_serving_scores(gpu_ranker, *inputs),
                compute_serving_scores(ranker, *inputs),
                **HALF_PRECISION_TOLERANCE,
            )
        assert len(list(loaded_rankers)) == 20


@needs_gpu
def test_cuda_graphs_stay_valid_when_others_are_destroyed(ranker, monkeypatch):
    monkeypatch.setattr("swingstream.models.ranking.cuda_graphs.MAX_GRAPHS", 2)
    replaced_ranker, active_ranker = (create_random_ranker(5000, "cuda") for _ in range(2))
    inputs = generate_random_inputs(ranker, [50] * 64, 200)
    compute_serving_scores(replaced_ranker, *inputs)
    compute_serving_scores(active_ranker, *inputs)
    del replaced_ranker
    for width in (50, 100, 150, 250):  # each evicts a graph
        gc.collect()
        torch.cuda.empty_cache()
        np.testing.assert_allclose(
            compute_serving_scores(active_ranker, *inputs),
            compute_serving_scores(ranker, *inputs),
            **HALF_PRECISION_TOLERANCE,
        )
        compute_serving_scores(active_ranker, *generate_random_inputs(ranker, [5], width))
