"""The Rust API, under the names that callers use.

rustdoc describes one crate at a time, and leaves out what is re-exported from another. This joins
the crates, and writes each path as its public name, so that a type may move between them.
"""

import json
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

RELEASED_CRATES = ["kvmesh", "kvmesh_transfer"]
_PATH = re.compile(r"\bkvmesh\w*(?:::\w+)+")
# Negative impls and `Drop` promise nothing, and callers cannot name the unstable traits.
_NO_PROMISE = re.compile(r"^impl.*(!core::|::(Drop|Freeze|UnsafeUnpin|StructuralPartialEq) for )")
# Exhaustiveness has lines of its own, and callers cannot see that private fields form a tuple.
_DETAIL = re.compile(r"#\[non_exhaustive\] |\(_(, _)*\)$")
_UNEXPORTED = "{unexported}"

Item = dict[str, Any]


def _cargo(*arguments: str, **environment: str) -> str:
    command = ["cargo", "--locked", "--quiet", *arguments]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


def _inner(item: Item) -> tuple[str, Any]:
    [(kind, inner)] = item["inner"].items()
    return kind, inner


class Crate:
    """One crate's rustdoc JSON, with each item's signature."""

    def __init__(self, file: Path) -> None:
        self._json = json.loads(file.read_text())
        self._signatures: dict[int, str] = {}
        for line in _cargo("run", "-p", "kvmesh-rust-items", str(file)).splitlines():
            number, signature = line.split(" ", 1)
            self._signatures[int(number)] = _DETAIL.sub("", signature)

    def item(self, number: int) -> Item | None:
        """The item with this id, unless it is private or of another crate."""
        item: Item | None = self._json["index"].get(str(number))
        return item

    def definition(self, number: int) -> str:
        """The path at which an item is defined, which is the same seen from every crate."""
        return "::".join(self._json["paths"][str(number)]["path"])

    def definitions(self) -> dict[str, Item]:
        """This crate's own items by their definitions."""
        own = (int(number) for number, it in self._json["paths"].items() if it["crate_id"] == 0)
        return {self.definition(number): item for number in own if (item := self.item(number))}

    def lines(self, item: Item) -> Iterator[str]:
        """An item and its fields, variants, methods and trait impls."""
        kind, inner = _inner(item)
        signature = self._signatures.get(item["id"])
        if kind == "module" or signature is None or _NO_PROMISE.match(signature):
            return
        yield signature
        if " const fn " in signature:
            yield signature.replace(" const fn ", " fn ")
        members, is_complete = self._members(kind, inner)
        if is_complete and "non_exhaustive" not in item["attrs"]:
            # Callers may list these in a literal or a pattern, so one more would break them.
            names = ", ".join(sorted(member["name"] for member in members))
            yield f"exhaustive {_PATH.findall(signature)[0]} {{ {names} }}"
        if kind == "trait":
            required = (it["name"] for it in members if not _is_provided(it))
            yield " ".join([signature, "requires", *sorted(required)])
        if kind == "impl" and inner["trait"]:
            # The trait fixes the methods' signatures, but not the associated types.
            members = [it for it in members if "assoc_type" in it["inner"]]
        impls = inner.get("impls", []) if kind in ("struct", "enum") else []
        for member in [*members, *filter(None, map(self.item, impls))]:
            yield from self.lines(member)

    def _members(self, kind: str, inner: Any) -> tuple[list[Item], bool]:
        """The public members, and whether they are a whole list of fields or variants."""
        numbers, is_complete = [], False
        if kind in ("impl", "trait"):
            numbers = inner["items"]
        elif kind == "enum":
            numbers, is_complete = inner["variants"], not inner["has_stripped_variants"]
        elif kind in ("struct", "variant"):
            match inner["kind"]:
                case {"tuple": numbers}:
                    is_complete = None not in numbers
                case {"plain": shape} | {"struct": shape}:
                    numbers, is_complete = shape["fields"], not shape["has_stripped_fields"]
                case _:
                    is_complete = True
        return [item for number in numbers if (item := self.item(number))], is_complete


def _is_provided(member: Item) -> bool:
    _, inner = _inner(member)
    return bool(inner.get("has_body") or inner.get("value") or inner.get("type"))


class Workspace:
    """The crates, joined by their re-exports."""

    def __init__(self, crates: dict[str, Crate], released: set[str]) -> None:
        self._items = {
            definition: (crate, item)
            for crate in crates.values()
            for definition, item in crate.definitions().items()
        }
        self._definitions = {definition: definition for definition in self._items}
        self._public: dict[str, list[str]] = defaultdict(list)
        for name in crates:
            for path, definition in self._exports(*self._items[name], name):
                self._definitions[path] = definition
                if name in RELEASED_CRATES:
                    self._public[definition].append(path)
        # A type keeps its name in the snapshot when it gains another.
        for paths in self._public.values():
            paths.sort(key=lambda path: (f"name {path}" not in released, path.count(":"), path))

    def _exports(self, crate: Crate, module: Item, prefix: str) -> Iterator[tuple[str, str]]:
        """Each path under a module, with its definition."""
        for child in filter(None, map(crate.item, module["inner"]["module"]["items"])):
            kind, inner = _inner(child)
            target = inner["id"] if kind == "use" else child["id"]
            local = crate.item(target)
            found = (crate, local) if local else self._items.get(crate.definition(target))
            path = prefix
            if not (kind == "use" and inner["is_glob"]):
                path += f"::{inner['name'] if kind == 'use' else child['name']}"
                yield path, crate.definition(target)
            if found and "module" in found[1]["inner"]:
                yield from self._exports(*found, path)

    def _rename(self, match: re.Match[str], unexported: set[str]) -> str:
        parts = match[0].split("::")
        for length in range(len(parts), 1, -1):
            definition = self._definitions.get("::".join(parts[:length]), "")
            if definition in self._public:
                return "::".join([self._public[definition][0], *parts[length:]])
            if definition in self._items and "variant" not in self._items[definition][1]["inner"]:
                unexported.add(definition)
                return "::".join([_UNEXPORTED, *parts[length - 1 :]])
        return f"{_UNEXPORTED}::{parts[-1]}"

    def lines(self) -> Iterator[str]:
        """Every public name, and all that can be reached from one."""
        for first, *others in self._public.values():
            yield f"name {first}"
            yield from (f"name {other} = {first}" for other in others)
        reached = list(self._public.keys() & self._items.keys())
        for definition in reached:
            crate, item = self._items[definition]
            for written in crate.lines(item):
                unexported: set[str] = set()
                line = _PATH.sub(partial(self._rename, unexported=unexported), written)
                unexported.discard(definition)
                # A conversion from a type that callers cannot name is of no use to them.
                if not (unexported and line.startswith("impl")):
                    reached.extend(unexported.difference(reached))
                    yield line


def describe(released: set[str]) -> set[str]:
    """What the checkout offers, with the names of the snapshot `released` where it has a choice."""
    metadata = json.loads(_cargo("metadata", "--no-deps", "--format-version=1"))
    rustdoc = str(Path("api/rustdoc-json").resolve())
    _cargo("doc", "--lib", "--no-deps", "--features=rdma", RUSTDOC=rustdoc)
    lines, crates = set(), {}
    for package in metadata["packages"]:
        name = package["name"].replace("-", "_")
        if package["id"] in metadata["workspace_default_members"]:
            crates[name] = Crate(Path(metadata["target_directory"], "doc", f"{name}.json"))
        if name in RELEASED_CRATES:
            lines |= {f"feature {package['name']}/{feature}" for feature in package["features"]}
    return lines | set(Workspace(crates, released).lines())
