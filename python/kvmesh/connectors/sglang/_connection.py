"""A connector's connection, and the namespace that suits the engine's present weights."""

from collections.abc import Iterable, Mapping
from typing import Any

from kvmesh._native import Pieces
from kvmesh.connectors import _announcer
from kvmesh.connectors._cache import Cache, Space
from kvmesh.connectors._logs import log
from kvmesh.connectors.sglang._engine import UNKNOWN_WEIGHTS, Engine
from kvmesh.connectors.sglang._events import Events
from kvmesh.connectors.sglang._keys import PoolKeys


class Connection:
    """What the linker and the storage backend share. Their blocks meet if their formats agree."""

    def __init__(self, settings: Mapping[str, Any], model_name: str = "") -> None:
        """`model_name` is all that is known of the model where there is no scheduler."""
        self._engine, self._model_name = Engine.current(), model_name
        self._announces = _announcer.is_wanted(settings)
        self._cache = Cache(settings, {_announcer.SETTING})
        unknown = self._engine is not None and self._engine.first_weights == UNKNOWN_WEIGHTS
        self._unnamed = unknown and self._cache.identity is None
        if self._unnamed:
            log.warning("kvmesh is off, as it does not know the weights; name them with `identity`")
        self._format: Mapping[str, object] = {}
        self._spaces: dict[str, Space] = {}
        self._buffers: set[int] = set()

    def open(self, page_format: Mapping[str, object]) -> None:
        """Take the facts that decide how pages are laid out in objects."""
        self._format = page_format
        self._spaces.clear()
        self.space()

    def announce(self, keys: PoolKeys) -> None:
        """Tell routers which of a pool's pages lie on this host, if SGLang publishes events."""
        if self._announces and (engine := self._engine) and engine.has_events:

            def namespace() -> str | None:
                space = self.space()
                return None if space is None else space.namespace

            engine.observer = Events(self._cache, engine, keys, namespace)

    def space(self) -> Space | None:
        """The namespace for the KV that SGLang has now, or None if that must not be shared."""
        weights = self._engine.weights if self._engine else UNKNOWN_WEIGHTS
        if weights is None or (weights == UNKNOWN_WEIGHTS and self._unnamed):
            return None
        if (space := self._spaces.get(weights)) is None:
            space = self._cache.space(self._namespace(weights))
            self._spaces = {weights: space}
        return space

    def _namespace(self, weights: str) -> str:
        if (engine := self._engine) is None:
            return self._cache.namespace("sglang", self._model_name, pages=self._format)
        facts: dict[str, object] = {"pages": self._format, "dtype": engine.kv_dtype}
        if self._cache.identity is None:
            facts |= engine.settings
        # An operator's name holds for the weights that the server started with.
        if self._cache.identity is None or weights != engine.first_weights:
            facts["weights"] = weights
        return self._cache.namespace("sglang", engine.family, **facts)

    def register(self, buffers: Iterable[Any]) -> None:
        """Make tensors fast to use."""
        for storage in (buffer.untyped_storage() for buffer in buffers if buffer is not None):
            if storage.device.type == "cuda" and not self._buffers:
                self._cache.start_warming()
            if storage.nbytes() > 0 and storage.data_ptr() not in self._buffers:
                self._buffers.add(storage.data_ptr())
                self._cache.register(Pieces([storage.data_ptr()], storage.nbytes(), storage))

    def close(self) -> None:
        """Disconnect. Calls in progress fail."""
        if self._engine is not None:
            self._engine.observer = None
        self._cache.close()
