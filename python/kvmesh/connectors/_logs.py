"""The connectors' logger, which also gets the records of kvmesh's own threads."""

import logging
import threading

from kvmesh._native import LogQueue

log = logging.getLogger("kvmesh.connectors")


def log_through(engine: str) -> None:
    """Hand all our records to the engine's logger of that name, with its level and handlers."""
    log.parent = logging.getLogger(engine)
    # This makes the logger forget the level that it had inherited.
    log.setLevel(log.level)
    threading.Thread(target=_forward, args=[LogQueue()], name="kvmesh-logs", daemon=True).start()


def _forward(queue: LogQueue) -> None:
    while (record := queue.take()) is not None:
        level, text = record
        log.log(level, "kvmesh: %s", text)
