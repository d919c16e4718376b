import asyncio
import threading

import pytest
import torch

from fastdecode import AsyncEngine, DecodingParams, Engine
from fastdecode.engine.async_engine import EngineClosed, QueueFull
from tests import tiny
from tests.engine.helpers import join_tokens

LONG = DecodingParams(max_new_tokens=600)


def test_concurrent_readers_get_the_tokens_of_transformers():
    model = tiny.get_cached_model("llama")

    async def text(engine, first):
        return join_tokens([update async for update in engine.generate([first, 7], DecodingParams(max_new_tokens=8))])

    async def main():
        async with AsyncEngine(model, max_batch=2) as engine:
            return await asyncio.gather(*(text(engine, first) for first in range(3, 8)))

    ids = torch.tensor([[first, 7] for first in range(3, 8)], device=model.device)
    assert asyncio.run(main()) == model.generate(ids, max_new_tokens=8)[:, 2:].tolist()


def test_a_cancelled_readers_row_is_free_at_the_next_step(monkeypatch):
    core, gate, batches = Engine(tiny.get_cached_model("llama")), threading.Semaphore(1), []
    step = core.step

    def run_gated_step():
        if updates := step():  # on a GPU, the updates are one step late
            batches.append({update.request_id for update in updates})
            gate.acquire(timeout=60)
        return updates

    monkeypatch.setattr(core, "step", run_gated_step)

    async def main():
        async with AsyncEngine(core) as engine:
            leaver = engine.generate([5], LONG)
            await anext(leaver)
            while len(batches) < 2:
                await asyncio.sleep(0.001)
            await leaver.aclose()  # the thread is held at the end of its second step
            stream = engine.submit_requests([core.create_request([6], DecodingParams(max_new_tokens=2))])
            gate.release(10)
            assert len([update async for update in stream]) == 2

    asyncio.run(main())
    assert batches == [{0}, {0}, {1}, {1}]


def test_a_full_queue_refuses_all_of_a_call_and_closing_ends_the_rest():
    async def main():
        engine = AsyncEngine(tiny.get_cached_model("llama"), max_batch=1, max_queue=2)
        requests = [engine.engine.create_request([5], LONG) for _ in range(4)]
        stream = engine.submit_requests(requests[:2])
        with pytest.raises(QueueFull):
            engine.submit_requests(requests[2:])
        with pytest.raises(ValueError, match="limit is 3"):
            engine.submit_requests(requests)
        await engine.close("Over.")
        assert [update.error async for update in stream] == ["Over."] * 2
        assert engine.engine.load[:2] == (0, 0)
        with pytest.raises(EngineClosed):
            engine.submit_requests(requests[2:])

    asyncio.run(main())


def test_readers_are_released_if_the_thread_dies(monkeypatch):
    async def main():
        async with AsyncEngine(tiny.get_cached_model("llama")) as engine:
            monkeypatch.setattr(engine.engine, "step", lambda: 1 / 0)
            (update,) = [update async for update in engine.generate([5])]
            assert "ZeroDivisionError" in update.error and engine.closed

    asyncio.run(main())
