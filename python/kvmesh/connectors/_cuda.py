"""Ordering background copies after an engine's GPU work, without disturbing that work."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from kvmesh.errors import TransferError

_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_RELAXED = 2


class CopyOrder:
    """Lets other threads wait for what an engine has queued on one GPU."""

    def __init__(self, device: Any) -> None:
        self._device, self._driver = device, ctypes.CDLL("libcuda.so.1")
        # Streams from torch come from a small pool, so the engine may be using the same one.
        stream = ctypes.c_void_p()
        with torch.cuda.device(device):
            self._call("cuStreamCreate", ctypes.byref(stream), _STREAM_NON_BLOCKING)
        self.idle_stream: int = stream.value or 0
        """The stream for copies to follow, so that none waits for the engine's later work."""

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            raise TransferError(f"{function} failed with CUDA error {status}")

    def mark(self) -> Callable[[], None]:
        """Mark the end of the work queued so far. The result blocks one of our threads until the
        GPU gets there."""
        queued = torch.cuda.Event(blocking=True)
        queued.record(torch.cuda.current_stream(self._device))

        def wait() -> None:
            # In the default mode, a wait would break a graph capture on any other thread.
            mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
            with torch.cuda.device(self._device):
                self._call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
                queued.synchronize()

        return wait
