"""Threads for calls that run in the background."""

import asyncio
import contextlib
import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kvmesh.errors import BusyError

T = TypeVar("T")

MAX_WAITING_CALLS = 65_536
ASYNC_THREADS = 64
IDLE_SECONDS = 10


class Workers:
    """A pool of daemon threads. `ThreadPoolExecutor` would make the exit wait for deadlines."""

    def __init__(self, name: str, threads: int) -> None:
        self._name, self._most = name, threads
        self.reset()

    def reset(self) -> None:
        """Start empty, as a forked child must."""
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads = self._idle = 0

    def submit(self, call: Callable[[], T]) -> Future[T]:
        """Run `call` when a thread is free."""
        future: Future[T] = Future()
        with self._changed:
            if len(self._waiting) >= MAX_WAITING_CALLS:
                raise BusyError(f"{MAX_WAITING_CALLS} calls are waiting; let some finish first")
            if len(self._waiting) >= self._idle and self._threads < self._most:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._threads += 1
            self._waiting.append((future, call))
            self._changed.notify()
        return future

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._waiting, IDLE_SECONDS)
            self._idle -= 1
            if not self._waiting:
                self._threads -= 1
                return False
            future, call = self._waiting.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
        return True


_async_workers = Workers("kvmesh-async", ASYNC_THREADS)
os.register_at_fork(after_in_child=_async_workers.reset)


async def in_background(call: Callable[[], T], stop: Callable[[], None] | None = None) -> T:
    """Await a blocking call. If the task is cancelled, `stop` the call and wait until it has
    ended, so that its buffers are the caller's again."""
    running = _async_workers.submit(lambda: contextvars.Context().run(call))
    outcome = asyncio.wrap_future(running)
    try:
        return await asyncio.shield(outcome)
    except asyncio.CancelledError:
        if stop is not None:
            stop()
        running.cancel()
        while not outcome.done():
            with contextlib.suppress(asyncio.CancelledError, Exception):
                await asyncio.shield(outcome)
        raise
