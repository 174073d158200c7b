"""Tells models apart, given only what LMCache says of them: the name or path that an engine got."""

import hashlib
import threading
from concurrent.futures import Future
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from kvmesh._workers import Workers
from kvmesh.connectors._logs import log

_IGNORED_FILES = (".*", "*.md", "LICENSE*", "tokenizer*", "*.jinja", "generation_config.json")

# Each file's path, size and time of change.
_Listing = list[tuple[Path, int, int]]


def _list(model: str) -> _Listing:
    """The files of a model that is a folder or a file here. A relative path was the engine's."""
    path = Path(model)
    try:
        paths = sorted(path.iterdir()) if path.is_absolute() and path.is_dir() else [path]
        files = (it for it in paths if it.is_absolute() and it.is_file())
        counted = (
            it for it in files if not any(map(partial(fnmatchcase, it.name), _IGNORED_FILES))
        )
        return [(it, stat.st_size, stat.st_ctime_ns) for it in counted for stat in [it.stat()]]
    except OSError:
        return []


def _digest(listing: _Listing) -> str:
    digest = hashlib.sha256()
    for path, _, _ in listing:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest() + bytes(Path(path.name)))
    return digest.hexdigest()[:32]


class ModelFiles:
    """The digest of a model's files, as they were when LMCache first named the model."""

    def __init__(self, model: str, hashers: Workers) -> None:
        self._model, self._hashers = model, hashers
        self._lock = threading.Lock()
        self._listing = _list(model)
        self.are_here = bool(self._listing)
        self._first = self._latest = self._hash()

    def _hash(self) -> Future[str]:
        digest = self._hashers.submit(partial(_digest, self._listing))
        digest.add_done_callback(self._report)
        return digest

    def _report(self, digest: Future[str]) -> None:
        if (error := digest.exception()) is not None:
            log.error("kvmesh is off for %r, which it cannot read: %s", self._model, error)

    def digest(self, seconds: float) -> str | None:
        """None if it takes longer than `seconds`, or if the files have changed: engines with the
        old weights and with the new ones then go by the same name."""
        with self._lock:
            if (listing := _list(self._model)) and listing != self._listing:
                self._listing, self._latest = listing, self._hash()
                log.warning(
                    "the files of %r were written to; if they differ now, kvmesh is off for that "
                    "model until its engines and this server have restarted",
                    self._model,
                )
        try:
            # The one thread hashes in order, so the first digest is ready if the latest is.
            latest = self._latest.result(seconds)
            return latest if latest == self._first.result() else None
        except (TimeoutError, OSError):
            return None


class Models:
    """The facts of each model that LMCache has named."""

    def __init__(self, seconds: float, *, is_named: bool) -> None:
        """A call waits `seconds` for files to be hashed. With `is_named`, the operator vouches."""
        self._seconds, self._is_named = seconds, is_named
        self._hashers = Workers("kvmesh-digest", 1)
        self._lock = threading.Lock()
        self._files: dict[str, ModelFiles] = {}

    def identify(self, model: str) -> tuple[str, str] | None:
        """Return a label and what stands for the weights, or None if nothing must be shared."""
        # One server can hold several models, so an operator's name does not replace theirs.
        by_name = (model.rstrip("/"),) * 2
        if self._is_named:
            return by_name
        with self._lock:
            if (files := self._files.get(model)) is None:
                files = self._files[model] = ModelFiles(model, self._hashers)
                if not files.are_here:
                    log.warning(
                        "kvmesh knows %r only by name, as it is no folder on this host; set "
                        "`identity`, and change it whenever the weights change",
                        model,
                    )
        if not files.are_here:
            return by_name
        digest = files.digest(self._seconds)
        return None if digest is None else ("files", digest)
