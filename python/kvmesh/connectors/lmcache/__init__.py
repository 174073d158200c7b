"""An L2 adapter for the LMCache server.

--l2-adapter with type "plugin", module_path "kvmesh.connectors.lmcache" and class_name
"KvmeshL2Adapter".
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from lmcache.lmcache_native import Bitmap
from lmcache.logging import init_logger
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.platform import create_event_notifier

from kvmesh._native import Lookup, Pieces
from kvmesh._workers import Workers
from kvmesh.connectors._cache import Cache, Space
from kvmesh.connectors._logs import log, log_through
from kvmesh.connectors.lmcache._models import Models
from kvmesh.errors import BusyError

__all__ = ["KvmeshL2Adapter"]

_THREADS_PER_LANE = 4
_DRAIN_SECONDS = 30
# The layout of objects that are plain bytes to LMCache, as they are behind a serializer.
_OPAQUE = ""


def _layout(shapes: Any, dtypes: Any) -> str:
    parts = [
        f"{dtype}{list(shape)}" for shape, dtype in zip(shapes or (), dtypes or (), strict=True)
    ]
    return _OPAQUE if all(len(shape) == 1 for shape in shapes or ()) else ",".join(parts)


def _chunk(key: Any) -> str:
    """What the parts of a chunk share, across ranks and object groups."""
    return f"{key.chunk_hash.hex()}@{key.cache_salt}"


def _name(key: Any) -> str:
    return f"{_chunk(key)}/{key.object_group_id}/{key.kv_rank:08x}"


def _pieces(objects: Sequence[Any]) -> Pieces:
    return Pieces([it.data_ptr for it in objects], [it.get_size() for it in objects], objects)


def _bitmap(size: int, positions: Iterable[int]) -> Any:
    bitmap = Bitmap(size)
    for at in positions:
        bitmap.set(at)
    return bitmap


class _Lane:
    """One kind of task: its threads, its results, and the descriptor that announces them."""

    def __init__(self, name: str) -> None:
        self.notifier = create_event_notifier()
        self._workers = Workers(f"kvmesh-{name}", _THREADS_PER_LANE)
        self._changed = threading.Condition()
        self._results: dict[int, Any] = {}
        self._running = 0

    def start(self, task: int, work: Callable[[], Any], failure: Any) -> int:
        """Run `work`. Every task gets a result, or LMCache would wait for ever."""

        def run() -> None:
            result = failure
            try:
                result = work()
            except Exception:
                log.exception("a kvmesh task failed")
            finally:
                self._finish(task, result)

        with self._changed:
            self._running += 1
        try:
            self._workers.submit(run)
        except BusyError:
            self._finish(task, failure)
        return task

    def _finish(self, task: int, result: Any) -> None:
        with self._changed:
            self._results[task] = result
            self.notifier.notify()
            self._running -= 1
            self._changed.notify_all()

    def take(self, task: int) -> Any:
        """Return a task's result once, and None before and after."""
        with self._changed:
            return self._results.pop(task, None)

    def take_all(self) -> dict[int, Any]:
        """Return the results that nobody has taken."""
        with self._changed:
            results, self._results = self._results, {}
        return results

    def close(self) -> None:
        """Wait until no task uses LMCache's memory."""
        with self._changed:
            if self._changed.wait_for(lambda: self._running == 0, _DRAIN_SECONDS):
                self.notifier.close()


class KvmeshL2Adapter(L2AdapterInterface):
    """Moves chunks straight between LMCache's L1 arena and the store. Its locks are holds."""

    def __init__(self, params: Mapping[str, Any], l1_memory_desc: Any = None) -> None:
        super().__init__()
        log_through(init_logger("lmcache.kvmesh").name)
        self._cache = Cache(params)
        self._models = Models(self._cache.lookup_seconds, is_named=bool(self._cache.identity))
        if (arena := l1_memory_desc) is not None:
            # An arena that grows on demand has only its first part in memory.
            size = arena.stable_registration_size or arena.size
            self._cache.register(Pieces([arena.ptr], size))
        self._stores, self._lookups, self._loads = map(_Lane, ("store", "lookup", "load"))
        self._tasks = itertools.count()
        self._spaces: dict[tuple[str, str], Space] = {}
        # A hold ends when the last of its keys is unlocked.
        self._holds: dict[Any, list[Lookup]] = {}
        self._holds_lock = threading.Lock()

    def _space(self, model: str, layout: str) -> Space | None:
        if (identity := self._models.identify(model)) is None:
            return None
        if (model, layout) not in self._spaces:
            label, weights = identity
            namespace = self._cache.namespace("lmcache", label, weights=weights, layout=layout)
            self._spaces[model, layout] = self._cache.space(namespace)
        return self._spaces[model, layout]

    def _chains(self, keys: Sequence[Any], layouts: Iterable[str]) -> list[tuple[Space, list[int]]]:
        """Split positions in `keys` into runs of one model, rank and object group. Those of a
        model that must not be shared are left out."""
        chains = defaultdict(list)
        for at, (key, layout) in enumerate(zip(keys, layouts, strict=True)):
            chains[key.model_name, layout, key.kv_rank, key.object_group_id].append(at)
        spaces = {it: self._space(*it) for it in {chain[:2] for chain in chains}}
        return [(space, ats) for chain, ats in chains.items() if (space := spaces[chain[:2]])]

    def get_store_event_fd(self) -> int:
        """Return the descriptor that announces finished stores."""
        return int(self._stores.notifier.fileno())

    def get_lookup_and_lock_event_fd(self) -> int:
        """Return the descriptor that announces finished lookups."""
        return int(self._lookups.notifier.fileno())

    def get_load_event_fd(self) -> int:
        """Return the descriptor that announces finished loads."""
        return int(self._loads.notifier.fileno())

    def submit_store_task(self, keys: list[Any], objects: list[Any]) -> int:
        """Start storing chunks."""
        work = partial(self._store, list(keys), list(objects))
        return self._stores.start(next(self._tasks), work, L2StoreResult(False, 0))

    def _store(self, keys: list[Any], objects: list[Any]) -> Any:
        stored: list[int] = []
        for space, ats in self._chains(
            keys, (_layout(it.meta.shapes, it.meta.dtypes) for it in objects)
        ):
            names, groups = [_name(keys[at]) for at in ats], [_chunk(keys[at]) for at in ats]
            sources = _pieces([objects[at] for at in ats])
            stored += itertools.compress(ats, space.save(names, sources, None, groups))
        sizes = [objects[at].get_size() for at in stored]
        self._notify_keys_stored([keys[at] for at in stored], sizes)
        return L2StoreResult(len(stored) == len(keys), sum(sizes))

    def pop_completed_store_tasks(self) -> dict[int, Any]:
        """Take the results of finished stores."""
        return self._stores.take_all()

    def submit_lookup_and_lock_task(self, keys: list[Any], group_layout_descs: Any) -> int:
        """Start finding and holding chunks."""
        layouts = {group: _layout(it.shapes, it.dtypes) for group, it in group_layout_descs.items()}
        work = partial(self._look_up, list(keys), layouts)
        return self._lookups.start(next(self._tasks), work, Bitmap(len(keys)))

    def _look_up(self, keys: list[Any], layouts: Mapping[int, str]) -> Any:
        found = self._hold(keys, [layouts.get(key.object_group_id, _OPAQUE) for key in keys])
        if not found and any(layouts.values()):
            # Behind a serializer, lookups name the layout and stores do not.
            found = self._hold(keys, [_OPAQUE] * len(keys))
        return _bitmap(len(keys), found)

    def _hold(self, keys: list[Any], layouts: list[str]) -> list[int]:
        found = []
        for space, ats in self._chains(keys, layouts):
            if (hold := space.lookup([_name(keys[at]) for at in ats], prefix=False)) is not None:
                with self._holds_lock:
                    for at in itertools.compress(ats, hold.hits):
                        self._holds.setdefault(keys[at], []).append(hold)
                        found.append(at)
        return found

    def query_lookup_and_lock_result(self, task_id: int) -> Any:
        """Take a finished lookup's bitmap."""
        return self._lookups.take(task_id)

    def submit_unlock(self, keys: list[Any]) -> None:
        """Give up the oldest hold on each key."""
        with self._holds_lock:
            for key in keys:
                if later := self._holds.pop(key, [])[1:]:
                    self._holds[key] = later

    def submit_load_task(self, keys: list[Any], objects: list[Any]) -> int:
        """Start loading chunks."""
        work = partial(self._load, list(keys), list(objects))
        return self._loads.start(next(self._tasks), work, Bitmap(len(keys)))

    def _load(self, keys: list[Any], objects: list[Any]) -> Any:
        layouts = [_layout(it.meta.shapes, it.meta.dtypes) for it in objects]
        loaded: list[int] = []
        for space, ats in self._chains(keys, layouts):
            names, targets = [_name(keys[at]) for at in ats], _pieces([objects[at] for at in ats])
            # A serializer's buffer has room for its worst case.
            arrived = space.load(names, targets, exact=layouts[ats[0]] != _OPAQUE)
            loaded += itertools.compress(ats, arrived)
        self._notify_keys_accessed([keys[at] for at in loaded])
        return _bitmap(len(keys), loaded)

    def query_load_result(self, task_id: int) -> Any:
        """Take a finished load's bitmap."""
        return self._loads.take(task_id)

    def delete(self, keys: list[Any]) -> None:
        """Remove chunks, in each layout that this process has met."""
        for (model, _), space in list(self._spaces.items()):
            own = [key for key in keys if key.model_name == model]
            sizes = space.remove([_name(key) for key in own])
            gone = [(key, size) for key, size in zip(own, sizes, strict=True) if size is not None]
            self._notify_keys_deleted([key for key, _ in gone], [size for _, size in gone])

    def get_memory_tags(self) -> Any:
        """Say that the bytes are in other hosts' memory."""
        return MemoryTags(MemorySegment.DRAM, MemoryResidency.REMOTE)

    def report_status(self) -> dict[str, Any]:
        """Report health and the client's metrics."""
        metrics = asdict(self._cache.client.metrics())
        return {"is_healthy": self._cache.is_up, "type": "kvmesh", "metrics": metrics}

    def close(self) -> None:
        """Fail the tasks under way, wait for them, and disconnect."""
        self._cache.close()
        for lane in (self._stores, self._lookups, self._loads):
            lane.close()
