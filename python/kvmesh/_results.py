"""What calls return."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Generic, NamedTuple, TypeVar

from kvmesh.errors import KvmeshError

T = TypeVar("T")


@dataclass(slots=True)
class Results(Generic[T]):
    """One result for each key of a batch. Indexing and iterating raise a failed key's error."""

    values: list[T]
    """In key order. A key that failed has None, 0 or False here."""
    errors: dict[int, KvmeshError]
    """The keys that failed or were missing, by position."""
    transports: list[str]
    """What carried the bytes."""

    @property
    def prefix(self) -> int:
        """How many keys, from the first, all succeeded."""
        return next(iter(self.errors), len(self.values))

    def check(self) -> list[T]:
        """Return the values, or raise the first error."""
        for at in self.errors:
            self[at]
        return self.values

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, at: int) -> T:
        value = self.values[at]
        if (error := self.errors.get(at % len(self.values))) is not None:
            # Keys share their exceptions, and a raised one would keep our caller's frames alive.
            raise type(error)(*error.args)
        return value

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self.values)))


@dataclass(frozen=True)
class Replica:
    """One copy of an object."""

    host: str
    address: str
    """Its store's."""
    tier: str
    """`dram`, `gpu` or `disk`."""


@dataclass(frozen=True)
class ObjectInfo:
    """What the master knows of an object."""

    size: int
    replicas: list[Replica]
    replicas_wanted: int
    pin: str
    held: bool
    expires_in: timedelta | None
    stored_bytes: int | None = None
    """What each replica takes, which is less than `size` if it is packed."""


@dataclass(frozen=True)
class CallMetrics:
    """The totals of one kind of call. `succeeded`, `missed` and `failed` count keys."""

    calls: int
    succeeded: int
    missed: int
    failed: int
    seconds: float
    latency: list[tuple[float, int]]
    """Each bucket's upper bound in seconds, and the calls in that bucket alone."""


class Moved(NamedTuple):
    """The bytes that one transport has carried."""

    read: int
    written: int


@dataclass(frozen=True)
class Metrics:
    """A client's totals since it connected."""

    puts: CallMetrics
    gets: CallMetrics
    lookups: CallMetrics
    transports: dict[str, Moved]
