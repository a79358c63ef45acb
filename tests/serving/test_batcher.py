import asyncio

import stillroom
from stillroom.serving.batcher import DynamicBatcher
from stillroom.tasks.task import Window


def test_concurrent_requests_share_batches_and_fail_independently(bundles):
    backend, batch_sizes = stillroom.load(bundles / "classify").backend, []
    windows = [Window([0, 9, 2], 3)] * 64
    windows[3] = Window([0, 10**6, 2], 3)

    async def run_requests():
        batcher = DynamicBatcher(backend, batch_sizes.append)
        return await asyncio.gather(*(batcher.run_windows([window]) for window in windows), return_exceptions=True)

    results = asyncio.run(run_requests())
    assert [index for index, result in enumerate(results) if isinstance(result, Exception)] == [3]
    assert sum(batch_sizes) == 64 and len(batch_sizes) <= backend.thread_count


def test_small_request_finishes_before_earlier_large_request(bundles):
    async def run_requests():
        batcher = DynamicBatcher(stillroom.load(bundles / "classify").backend, lambda _: None)
        large_request = asyncio.create_task(batcher.run_windows([Window([9] * 80, 80)] * 2000))
        await asyncio.sleep(0)
        await batcher.run_windows([Window([9], 1)])
        assert not large_request.done()
        await large_request

    asyncio.run(run_requests())
