"""Closing things: in a `with` block, or before the interpreter takes itself apart."""

import atexit
import itertools
import os
import weakref
from abc import ABC, abstractmethod
from typing import Self

from kvmesh import _native


class Closable(ABC):
    """A context manager that closes on exit."""

    @abstractmethod
    def close(self) -> None:
        """Release what it holds. Closing again does nothing."""

    def _close_for_exit(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_serials = itertools.count()
_open: weakref.WeakValueDictionary[int, Closable] = weakref.WeakValueDictionary()


def close_at_exit(closable: Closable) -> None:
    """Close it at the exit if it still exists, ahead of everything opened before it."""
    _open[next(_serials)] = closable


@atexit.register
def _leave() -> None:
    _native.leave()
    for closable in reversed(list(_open.values())):
        closable._close_for_exit()


def _forked() -> None:
    _native.forked()
    _open.clear()


os.register_at_fork(after_in_child=_forked)
