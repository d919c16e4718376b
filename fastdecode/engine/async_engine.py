"""The engine on a thread of its own, for asyncio."""

import asyncio
import contextlib
import logging
import queue
import threading
from collections import deque
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

from fastdecode.config import check_integer
from fastdecode.engine.engine import Engine
from fastdecode.engine.params import DecodingParams, Update
from fastdecode.engine.request import Request
from fastdecode.models.weight_update import Weights

logger = logging.getLogger(__name__)

MAX_QUEUE = 256


class QueueFull(RuntimeError):
    """The engine has as many requests as it may hold. Try again later."""


class EngineClosed(RuntimeError):
    """The engine was closed, or its thread failed."""


class _WeightUpdate(NamedTuple):
    weights: Weights
    future: Future[None]


class UpdateStream:
    """The updates of requests that were submitted together. They are buffered, so a slow reader blocks no other."""

    def __init__(self, engine: "AsyncEngine", request_ids: list[int]) -> None:
        self.request_ids = request_ids
        self.engine, self._open_ids = engine, set(request_ids)
        self._updates: deque[Update] = deque()
        self._has_updates = asyncio.Event()

    def add_update(self, update: Update) -> None:
        self._updates.append(update)
        self._has_updates.set()

    def abort(self, request_id: int) -> None:
        self._open_ids.discard(request_id)
        self.engine.abort(request_id)
        self._has_updates.set()

    def close(self) -> None:
        for request_id in list(self._open_ids):
            self.abort(request_id)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        while self._open_ids:
            if not self._updates:
                self._has_updates.clear()
                await self._has_updates.wait()
            elif (update := self._updates.popleft()).request_id in self._open_ids:
                if update.finish_reason is not None:
                    self._open_ids.remove(update.request_id)
                return update
        raise StopAsyncIteration


class AsyncEngine:
    """Runs an `Engine`, or one that it builds from a model and `options`. For one event loop at a time.

    It holds the engine's `max_batch` requests and `max_queue` more, and refuses others with `QueueFull`.
    """

    def __init__(self, model: Any, *, max_queue: int = MAX_QUEUE, **options: Any) -> None:
        check_integer("max_queue", max_queue, 0)
        if options and isinstance(model, Engine):
            raise TypeError(f"{', '.join(options)} can't change an Engine that is built. Pass it to Engine.")
        self.engine = model if isinstance(model, Engine) else Engine(model, **options)
        self.max_requests = self.engine.max_batch + max_queue
        self.closed: str | None = None  # the reason for which it accepts no more requests
        self._streams: dict[int, UpdateStream] = {}
        # A request is added, an id is aborted, and None stops the thread.
        self._commands: queue.SimpleQueue[Request | int | _WeightUpdate | None] = queue.SimpleQueue()
        self._weight_updates: set[Future[None]] = set()  # that are awaited
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._run_loop, name="fastdecode-engine", daemon=True)
        self._thread.start()

    async def generate(self, token_ids: Sequence[int], params: DecodingParams | None = None) -> AsyncIterator[Update]:
        """The updates of a prompt's outputs. Closing the iterator, or cancelling its reader, aborts them."""
        with contextlib.closing(self.submit_requests(self.engine.create_requests(token_ids, params))) as stream:
            async for update in stream:
                yield update

    async def update_weights(self, weights: Weights) -> None:
        """`Engine.update_weights`, between two steps. `weights` must not change until it returns."""
        self._check_open()
        self._bind_event_loop()
        self._weight_updates.add(future := Future[None]())
        self._commands.put(_WeightUpdate(weights, future))
        try:
            await asyncio.wrap_future(future)
        finally:
            self._weight_updates.remove(future)

    def check_queue_capacity(self, count: int) -> None:
        self._check_open()
        if count > self.max_requests:
            raise ValueError(
                f"{count} sequences were requested at once, and the limit is {self.max_requests}. Split them."
            )
        if len(self._streams) + count > self.max_requests:
            raise QueueFull(f"The queue is full: at most {self.max_requests} requests run or wait. Try again later.")

    def submit_requests(self, requests: list[Request]) -> UpdateStream:
        """Queue all of `requests`, from `Engine.create_request`, or none. The caller closes the stream."""
        self.check_queue_capacity(len(requests))
        self._bind_event_loop()
        stream = UpdateStream(self, [request.id for request in requests])
        for request in requests:
            self._streams[request.id] = stream
            self._commands.put(request)
        return stream

    def abort(self, request_id: int) -> None:
        """The request's row is free before the next step."""
        if (stream := self._streams.pop(request_id, None)) is not None:
            self._commands.put(request_id)
            stream.abort(request_id)

    async def close(self, reason: str = "The engine was closed.") -> None:
        """End every request with `reason` as its error, and stop the thread."""
        self._fail_all_requests(reason)
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: Any) -> None:
        await self.close()

    def _check_open(self) -> None:
        if self.closed is not None:
            raise EngineClosed(self.closed)

    def _bind_event_loop(self) -> None:
        if (loop := asyncio.get_running_loop()) is not self._loop and self._streams:
            raise RuntimeError("This AsyncEngine is in use on another event loop. Make one for each loop.")
        self._loop = loop

    def _handle_thread_failure(self, reason: str) -> None:
        self._fail_all_requests(reason)
        for future in self._weight_updates:
            if not future.done():
                future.set_exception(EngineClosed(reason))

    def _fail_all_requests(self, reason: str) -> None:
        self.closed = self.closed or reason
        for request_id in self._streams:
            self._commands.put(request_id)
        self._deliver_updates([Update(request_id, finish_reason="error", error=reason) for request_id in self._streams])

    def _deliver_updates(self, updates: list[Update]) -> None:
        for update in updates:
            if (stream := self._streams.get(update.request_id)) is not None:
                stream.add_update(update)
                if update.finish_reason is not None:
                    del self._streams[update.request_id]

    def _run_loop(self) -> None:
        try:
            while self._process_commands():
                if updates := self.engine.step():
                    self._call_on_event_loop(self._deliver_updates, updates)
        except Exception as error:
            logger.exception("The engine stopped.")
            reason = f"The engine stopped: {type(error).__name__}: {error}"
            self._call_on_event_loop(self._handle_thread_failure, reason)

    def _process_commands(self) -> bool:
        """Waits until there is work. Returns False when it is time to stop."""
        while not (self.engine.has_work and self._commands.empty()):
            command = self._commands.get()
            if command is None:
                return False
            if isinstance(command, Request):
                self.engine.enqueue_request(command)
            elif isinstance(command, _WeightUpdate):
                self._apply_weight_update(*command)
            else:
                self.engine.abort(command)
            del command  # an idle engine must not keep the weights of an update alive
        return True

    def _apply_weight_update(self, weights: Weights, future: Future[None]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                self.engine.update_weights(weights)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(None)

    def _call_on_event_loop(self, function: Any, argument: Any) -> None:
        assert self._loop is not None
        with contextlib.suppress(RuntimeError):  # the loop has closed, so there is no reader
            self._loop.call_soon_threadsafe(function, argument)
