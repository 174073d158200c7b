"""Handing a prompt from a prefiller to a decoder, through the pool.

A proxy sends the prefiller `do_remote_decode`, and gives what that answers to the decoder. The
prompt's whole blocks travel as ordinary prefix cache, and its tail under names of its own. The
prefiller answers before its saves have landed, so the decoder waits for the tail, which is last.
"""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvmesh._native import switch
from kvmesh._settings import duration
from kvmesh.connectors._cache import Cache
from kvmesh.connectors._logs import log
from kvmesh.connectors.vllm import _internals
from kvmesh.connectors.vllm._internals import Engine, Request
from kvmesh.connectors.vllm._lookups import Finder, Tail
from kvmesh.connectors.vllm._versions import Version

SETTINGS = frozenset({"handoff", "handoff_timeout"})

_DEFAULT_TIMEOUT = "10s"
# A decoder asks again after this share of the time that it has waited, within these limits.
_POLL_SHARE, _MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.05, 0.0005, 0.05


@dataclass
class Handoff:
    """One request's handoff, on either side."""

    tail: Tail
    is_incoming: bool
    namespace: object = None
    name: object = None
    """The tail's namespace and name, once the prefiller is saving it."""
    since: float = field(default_factory=time.monotonic)
    held_at: float = field(default_factory=time.monotonic)
    ended: threading.Event = field(default_factory=threading.Event)

    def note_saving(self, version: Version) -> None:
        """Note that the tail's save is planned."""
        self.namespace, self.name = version.namespace, self.tail.name(version.prefix)

    def answer(self, saves_work: bool) -> dict[str, Any]:
        """The `kv_transfer_params` for the decoder. It waits only for a tail that is named."""
        name = self.name if saves_work else None
        ours = {"namespace": self.namespace, "tail": name, "ranks": self.tail.ranks}
        return {"do_remote_prefill": True, "do_remote_decode": False, "kvmesh": ours}


class Handoffs:
    """Reads `kv_transfer_params`. Any client can send them, so they never choose what is loaded:
    each side names the tail from the prompt that it has."""

    def __init__(
        self, cache: Cache, engine: Engine, finder: Finder, settings: Mapping[str, Any]
    ) -> None:
        self._cache, self._engine, self._finder = cache, engine, finder
        # vLLM stops if two connectors of a MultiConnector answer the same proxy.
        self._is_on = switch("handoff", str(settings.get("handoff", engine.has_one_connector)))
        timeout = duration("handoff_timeout", settings.get("handoff_timeout", _DEFAULT_TIMEOUT))
        self.timeout_seconds = 0.0 if timeout is None else timeout.total_seconds()
        self._warnings: set[str] = set()

    def begin(self, request: Request, may_send: bool) -> Handoff | None:
        """Return a new request's handoff, if it asks for one."""
        params = request.kv_transfer_params
        if not self._is_on or not isinstance(params, dict) or request.resumable:
            return None
        if params.get("do_remote_prefill") and isinstance(ours := params.get("kvmesh"), dict):
            return self._incoming(request, ours)
        return self._outgoing(request) if params.get("do_remote_decode") and may_send else None

    def _tail(self, request: Request, ranks: int) -> Tail | None:
        # The decoder computes the last token for its logits, and any that a draft model awaits.
        left = max(1, self._engine.lookahead_tokens)
        if (stop := request.num_prompt_tokens - left) <= 0:
            return None
        start = self._engine.whole_blocks(max(0, stop - left))
        digest = _internals.hash_from(request, start, self._engine.hash_tokens)
        return Tail(range(start, stop), digest, ranks)

    def _outgoing(self, request: Request) -> Handoff | None:
        if (tail := self._tail(request, self._finder.ranks)) is None:
            return None
        # A recurrent state cannot be rewound, so the prefiller stops where the decoder starts.
        has_state = any(table.kind == "state" for table in self._engine.tables)
        if has_state and not self._engine.shorten(request, tail.tokens.stop):
            return None
        return Handoff(tail, is_incoming=False)

    def _incoming(self, request: Request, ours: dict[str, Any]) -> Handoff | None:
        ranks = ours.get("ranks")
        if type(ranks) is not int or not self._finder.can_read(ranks):
            self._warn_once(
                "this decoder cannot load the blocks of a prefiller with %.20r ranks, and computes "
                "its prompts again; give both the same tensor-parallel size",
                ranks,
            )
            return None
        tail = self._tail(request, ranks)
        return tail and Handoff(tail, True, ours.get("namespace"), ours.get("tail"))

    def is_expected(self, handoff: Handoff, version: Version) -> bool:
        """Whether the prefiller is saving the very tail that this decoder needs."""
        if handoff.name is None:
            return False
        if handoff.namespace != version.namespace:
            self._warn_once(
                "a prefiller's model or settings differ from this decoder's, which computes its "
                "prompts again; to see how, run: python -m kvmesh.connectors %.400r %r",
                handoff.namespace,
                version.namespace,
            )
            return False
        if handoff.name != handoff.tail.name(version.prefix):
            self._warn_once(
                "a prefiller answered for another prompt, so this decoder does not wait for it; "
                "send one prompt in a request, and give both the same tokenizer and adapters"
            )
            return False
        return True

    def wait(self, handoff: Handoff, version: Version) -> None:
        """Block until the tail is stored, the time is up, the request ends or no master answers."""
        space = self._cache.space(version.namespace)
        keys = self._finder.tail_keys(version.prefix, handoff.tail)
        while (stored := space.exists(keys)) is not None and not all(stored):
            if (waited := time.monotonic() - handoff.since) >= self.timeout_seconds:
                self._warn_once(
                    "a prefiller's blocks did not arrive within handoff_timeout (%g s), so this "
                    "decoder computes the rest; vllm:kvmesh_handoffs_total counts such requests",
                    self.timeout_seconds,
                )
                return
            pause = min(max(waited * _POLL_SHARE, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
            if handoff.ended.wait(pause):
                return

    def _warn_once(self, text: str, *values: object) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning(f"kvmesh: {text}", *values)
