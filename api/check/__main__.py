"""Fails if a line of a snapshot no longer holds. `scripts/check-api` sets this up and runs it."""

import argparse
import sys
from pathlib import Path

from . import commands, rust

_PARTS = ["rust", "python", "commands", "cluster"]


def _file(snapshot: str) -> Path:
    return Path("api", f"{snapshot}.txt")


def _released(snapshot: str) -> set[str]:
    return set(_file(snapshot).read_text().splitlines())


def _describe(part: str) -> dict[str, set[str]]:
    """The current lines of a part's snapshots."""
    if part == "rust":
        return {part: rust.describe(_released(part))}
    if part == "commands":
        return {part: commands.describe()}
    # These need the wheel and griffe.
    from . import cluster, python

    return {part: python.describe()} if part == "python" else cluster.describe()


def _holds(line: str, current: set[str]) -> bool:
    # A line with only a name says nothing of its type: a null JSON field, or a Python attribute.
    if line in current or any(it.startswith((f"{line}: ", f"def {line}(")) for it in current):
        return True
    if line.startswith(("def ", "async def ")):
        from . import python

        return python.still_accepts(line, current)
    # To require less breaks no caller.
    subject, requires, before = line.partition(" requires")
    now = (
        it.removeprefix(subject + requires) for it in current if it.startswith(subject + requires)
    )
    return bool(requires) and any(set(it.split()) <= set(before.split()) for it in now)


def main() -> int:
    """Check or rewrite the snapshots, and return the exit status."""
    parser = argparse.ArgumentParser("scripts/check-api")
    parser.add_argument("--update", action="store_true", help="rewrite the snapshots, at a release")
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(_PARTS)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts).difference(_PARTS):
        parser.error(f"{unknown.pop()!r} is none of {', '.join(_PARTS)}")

    is_broken = False
    for part in arguments.parts or _PARTS:
        for snapshot, current in _describe(part).items():
            released = _released(snapshot)
            broken = sorted(line for line in released if not _holds(line, current))
            print(f"{_file(snapshot)}: {len(broken)} broken, {len(current - released)} new")
            print("".join(f"  - {line}\n" for line in broken), end="")
            is_broken |= bool(broken)
            if arguments.update:
                _file(snapshot).write_text("".join(f"{line}\n" for line in sorted(current)))
    if is_broken and not arguments.update:
        print("Programs rely on the lines above: restore them. See docs/compatibility.md.")
        return 1
    return 0


sys.exit(main())
