"""How much background loads slow a model's work on the GPU."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_SIDE = 8192
# A GPU that starts to work lowers its clock to fit its power limit, and takes over a second to
# settle. Timing begun before that would blame the loads for up to a tenth.
_WARM_UP_PRODUCTS, _PRODUCTS = 1200, 300


def slowdown(load: Callable[[], object]) -> tuple[float, float]:
    """The share by which matrix products slow while `load` repeats, and its calls a second.

    They are compared with products before and after, and the GPU never rests in between.
    """
    import torch

    matrix = torch.randn(_SIDE, _SIDE, dtype=torch.bfloat16, device="cuda")
    stream, ended = torch.cuda.Stream(), threading.Event()
    torch.cuda.synchronize()

    def multiply(count: int = _PRODUCTS) -> float:
        started = time.perf_counter()
        with torch.cuda.stream(stream):
            for _ in range(count):
                torch.mm(matrix, matrix)
        stream.synchronize()
        return time.perf_counter() - started

    def keep_loading() -> float:
        started, calls = time.perf_counter(), 0
        while not ended.is_set():
            load()
            calls += 1
        return calls / (time.perf_counter() - started)

    multiply(_WARM_UP_PRODUCTS)
    before = multiply()
    with ThreadPoolExecutor(1) as thread:
        rate = thread.submit(keep_loading)
        try:
            beside = multiply(2 * _PRODUCTS)
        finally:
            ended.set()
        while not rate.done():
            multiply(4)
    return beside / (before + multiply()) - 1, rate.result()
