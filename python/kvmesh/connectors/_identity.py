"""What decides whether two engines share blocks: facts, which are hashed into a namespace."""

import enum
import functools
import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Set
from fnmatch import fnmatchcase
from typing import Any

from kvmesh._client import Client
from kvmesh.errors import NotFoundError

Facts = dict[str, Any]
"""JSON values by dotted name."""

FACTS_KEY = "identity"
"""The key under which a namespace keeps its own facts."""

_MAX_DEPTH = 12
_ABSENT = "(not set)"


def flatten(settings: Mapping[str, Any], ignored: Collection[str] = ()) -> Facts:
    """Turn nested settings of any type into facts. Those whose dotted names match a pattern in
    `ignored` are left out, with all that is beneath them; so are those that are None."""

    def leaves(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if value is None or any(fnmatchcase(path, pattern) for pattern in ignored):
            return
        if depth == _MAX_DEPTH or (fields := _fields(value)) is None:
            yield path, _json_value(value)
            return
        for name, inner in fields.items():
            yield from leaves(f"{path}.{name}", inner, depth + 1)

    return dict(sorted(it for name, value in settings.items() for it in leaves(name, value, 0)))


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if any(_fields(it) is not None for it in value) else None
    if isinstance(value, enum.Enum) or hasattr(value, "__qualname__") or hasattr(value, "tolist"):
        return None
    if not hasattr(value, "__dict__"):
        return None
    # Whether a cached property is there depends only on whether anybody has asked for it yet.
    return {"class": type(value)} | {
        name: inner
        for name, inner in vars(value).items()
        if not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def _json_value(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Set):
        return sorted(map(_json_value, value), key=str)
    if isinstance(value, list | tuple):
        return list(map(_json_value, value))
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    # A repr that holds an address differs in every process, which errs towards a miss.
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def describe(facts: Facts) -> str:
    """The facts as one line of JSON."""
    return json.dumps(facts, sort_keys=True, separators=(",", ":"))


def digest(facts: Facts) -> str:
    """A short name for the facts."""
    return hashlib.sha256(describe(facts).encode()).hexdigest()[:24]


def differences(first: Facts, second: Facts) -> dict[str, tuple[Any, Any]]:
    """Each fact that differs, with both values."""
    pairs = {name: (first.get(name, _ABSENT), second.get(name, _ABSENT)) for name in first | second}
    return {name: pair for name, pair in sorted(pairs.items()) if repr(pair[0]) != repr(pair[1])}


def facts_of(client: Client, namespace: str) -> Facts:
    """Fetch the facts that an engine stored in its namespace."""
    try:
        return dict(json.loads(client.with_options(namespace=namespace).get(FACTS_KEY)))
    except (NotFoundError, TypeError, ValueError):
        raise NotFoundError(
            f"no engine has described the namespace {namespace!r}; take the name from an engine's "
            "log or from `kvmesh namespace list`, and send that engine a request"
        ) from None


def explain(client: Client, first: str, second: str) -> dict[str, tuple[Any, Any]]:
    """Say why two engines' namespaces differ: each fact that does, with both values."""
    return differences(facts_of(client, first), facts_of(client, second))
