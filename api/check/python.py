"""Python's names and signatures, read from the installed packages."""

import ast
import enum
import importlib
import inspect
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

_MODULES = [
    "kvmesh",
    "kvmesh.errors",
    "kvmesh.transfer",
    *(f"kvmesh.compat.{name}" for name in ("allocator", "engine", "store")),
    *(f"mooncake.{name}" for name in ("allocator", "engine", "store")),
]
_CONNECTORS = ["lmcache", "sglang", "vllm"]
# Callers are handed these, and their constructors take private types.
_NOT_CONSTRUCTED = {f"kvmesh.transfer.{name}" for name in ("Peer", "Region", "Transfer")}
_PROTOCOLS = {
    *("__enter__", "__exit__", "__aenter__", "__aexit__"),
    *("__len__", "__iter__", "__getitem__", "__contains__"),
}


def _is_public(name: str) -> bool:
    return not name.startswith("_") or name in _PROTOCOLS


def _is_ours(value: object) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in ("kvmesh", "mooncake")


def _literal(text: str) -> str:
    """A default as the snapshot has it. Any but a literal could hold a private name."""
    try:
        return repr(ast.literal_eval(text))
    except (SyntaxError, ValueError):
        return "..."


def _signature(path: str, is_async: bool, parameters: list[tuple[str, Any, str | None]]) -> str:
    """A function's line, from each parameter's name, kind and default."""
    bare = []
    for name, kind, default in parameters:
        value = inspect.Parameter.empty if default is None else _Text(_literal(default))
        if name not in ("self", "cls"):
            bare.append(inspect.Parameter(name, kind, default=value))
    return f"{'async ' * is_async}def {path}{inspect.Signature(bare)}"


class _Text(str):
    """Source text, which a signature prints without quotes."""

    __repr__ = str.__str__


def _callable(path: str, value: Any) -> Iterator[str]:
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:
        # Exceptions, and native classes that callers do not construct.
        return
    yield _signature(
        path,
        inspect.iscoroutinefunction(value),
        [
            (it.name, it.kind, None if it.default is it.empty else repr(it.default))
            for it in parameters
        ],
    )
    for parameter in parameters:
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            [keywords] = typing.get_args(parameter.annotation)
            yield from (f"{path} takes {key}=" for key in keywords.__optional_keys__)
            yield " ".join([f"{path} requires", *sorted(keywords.__required_keys__)])


def _imported(
    path: str, value: Any, source: griffe.Module, names: dict[type, str]
) -> Iterator[str]:
    """What an imported object offers. Its source adds the attributes that instances are given."""
    if not inspect.isclass(value):
        if callable(value):
            yield from _callable(path, value)
        elif isinstance(value, enum.IntEnum):
            yield f"{path} = {int(value)}"
        else:
            yield path
        return
    yield f"class {path}"
    if not issubclass(value, enum.Enum) and path not in _NOT_CONSTRUCTED:
        yield from _callable(path, value)
    for base in value.__mro__[1:-1]:
        if base in names or issubclass(base, BaseException | tuple | int):
            yield f"{path} is a {names.get(base, base.__name__)}"
    for owner in filter(_is_ours, value.__mro__):
        written = source[f"{owner.__module__}.{owner.__qualname__}".removeprefix("kvmesh.")]
        for name in filter(_is_public, {*vars(owner), *written.members}):
            yield from _imported(f"{path}.{name}", getattr(value, name, None), source, names)


def _written(path: str, function: griffe.Function) -> str:
    """The line of a function that is known only from its source."""
    parameters = []
    for it in function.parameters:
        assert it.kind
        has_default = it.default is not None and not it.kind.name.startswith("var_")
        kind = getattr(inspect.Parameter, it.kind.name.upper())
        parameters.append((it.name, kind, str(it.default) if has_default else None))
    return _signature(path, "async" in function.labels, parameters)


def _connectors(source: griffe.Module) -> Iterator[str]:
    """The connectors import their serving engines, so they are read and not imported."""
    for module in (source[f"connectors.{name}"] for name in _CONNECTORS):
        for name in module.exports:
            path, export = f"{module.path}.{name}", module[name]
            yield f"class {path}" if export.is_class else path
            for member in export.all_members.values():
                if member.name == "__init__":
                    yield _written(path, member)
                elif _is_public(member.name):
                    at = f"{path}.{member.name}"
                    yield _written(at, member) if member.is_function else at


def describe() -> set[str]:
    """What the installed packages offer."""
    source = griffe.load("kvmesh")
    assert isinstance(source, griffe.Module)
    exports = {}
    for module in map(importlib.import_module, _MODULES):
        own = (name for name, it in vars(module).items() if not inspect.ismodule(it))
        for name in getattr(module, "__all__", list(filter(_is_public, own))):
            exports[f"{module.__name__}.{name}"] = getattr(module, name)
    names = {value: path for path, value in reversed(exports.items()) if inspect.isclass(value)}
    lines = {"kvmesh.__version__"} & {f"kvmesh.{name}" for name in source.members}
    for path, value in exports.items():
        if inspect.isclass(value) and names[value] != path:
            lines.add(f"{path} is {names[value]}")
        else:
            lines.update(_imported(path, value, source, names))
    return lines | set(_connectors(source))


def still_accepts(line: str, current: set[str]) -> bool:
    """Whether a function of the snapshot has only grown: every call to it still binds as it did."""
    head, bracket, parameters = line.partition("(")
    now = next((it for it in current if bracket and it.startswith(head + bracket)), None)
    if now is None:
        return False
    old, new = (
        griffe.visit("module", Path("module.py"), f"def function({text}: ...")
        for text in (parameters, now.partition("(")[2])
    )
    return not any(griffe.find_breaking_changes(old, new))
