import asyncio
from threading import Event as Flag
from types import SimpleNamespace

import pytest

from swingstream.app.http.batcher import MAX_QUEUED_BYTES, MAX_QUEUED_REQUESTS, MicroBatcher
from swingstream.app.http.errors import OverloadedError
from swingstream.app.http.sampler import estimate_quantile


def make_recommender(serve_batch):
    impressions = SimpleNamespace(record_served_results=lambda _: None, take_served_lists=list)
    return SimpleNamespace(serve_batch=serve_batch, impressions=impressions)


@pytest.mark.parametrize(("thread_count", "expected_sizes"), [(1, [64] * 31 + [16]), (8, [512] * 3 + [464])])
def test_queued_requests_are_batched_and_overflow_is_rejected(thread_count, expected_sizes):
    batch_sizes, unblocked = [], Flag()

    def serve_batch(requests):
        batch_sizes.append(len(requests))
        return [-request for request in requests]

    async def fill_queue():
        batcher = MicroBatcher(make_recommender(serve_batch), len, thread_count)
        batcher.schedule_callback(unblocked.wait)
        tasks = [asyncio.create_task(batcher.fetch_result(index, 10)) for index in range(MAX_QUEUED_REQUESTS)]
        await asyncio.sleep(0)
        with pytest.raises(OverloadedError, match="too many"):
            await batcher.fetch_result(0, 10)
        unblocked.set()
        return await asyncio.gather(*tasks)

    assert asyncio.run(fill_queue()) == [-index for index in range(MAX_QUEUED_REQUESTS)]
    assert batch_sizes == expected_sizes


def test_request_queue_is_bounded_in_bytes():
    async def fill_queue():
        batcher = MicroBatcher(make_recommender(list), len, 1)
        batcher.submit_request("large", MAX_QUEUED_BYTES, len)
        with pytest.raises(OverloadedError):
            batcher.submit_request("small", 1, len)
        await batcher.fetch_result("empty", 0)
        return await batcher.fetch_result("small", 1)

    assert asyncio.run(fill_queue()) == "small"


def test_quantile_is_interpolated_within_bucket():
    assert estimate_quantile({1: 50, 3: 100, float("inf"): 100}, 0.9) == pytest.approx(2.6)
    assert (estimate_quantile({1: 0, float("inf"): 5}, 0.9), estimate_quantile({}, 0.9)) == (1, None)
