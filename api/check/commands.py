"""Commands, flags and environment variables."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

_SOURCES = ["src", "client/src", "store/src", "transfer/src", "wire/src", "python/src"]
_OPTION = re.compile(r"(?:(-\w), )?(--[\w-]+)( <)?")


def _options(command: str, text: str) -> Iterator[str]:
    """What the entries under "Arguments" and "Options" say."""
    position = 0
    for entry in re.split(r"\n {2,6}(?=[<\[][A-Z]|--?\w)", text)[1:]:
        if option := _OPTION.match(entry):
            short, long, takes_value = option.groups()
            name = f"{command} {long}"
            yield name + " VALUE" * bool(takes_value)
            if short:
                yield f"{name} is also {short}"
        else:
            position += 1
            name = f"{command} #{position}"
            yield name
            if entry.split()[0].endswith("..."):
                yield f"{name} repeats"
        # Help is wrapped at any space.
        notes = " ".join(entry.split())
        yield from (f"{name} reads {it}" for it in re.findall(r"\[env: (\w+)", notes))
        yield from (f"{name} defaults to {it}" for it in re.findall(r"\[default: (\S+)\]", notes))
        listed = re.findall(r"\[possible values: (.*?)\]", notes)
        described = re.findall(r"^ +- ([\w-]+)", entry, re.MULTILINE)
        for value in [*", ".join(listed).replace(",", "").split(), *described]:
            yield f"{name} accepts {value}"


def _command(words: list[str]) -> Iterator[str]:
    command = " ".join(words)
    text = subprocess.check_output([*words, "--help"], text=True)
    usage = text.partition("Usage:")[2].partition("\n")[0]
    flags = re.findall(r"(--[\w-]+)(?: <.*?>)?", usage)
    positions = range(1, usage.count(" <") - len(re.findall(r"--[\w-]+ <", usage)) + 1)
    yield " ".join([command, "requires", *flags, *(f"#{at}" for at in positions)])
    yield from _options(command, text)
    subcommands = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
    for name, about in re.findall(r"^  (\S+)(.*)", subcommands, re.MULTILINE):
        for aliases in re.findall(r"\[alias(?:es)?: (.*?)\]", about):
            yield from (f"{command} {name} is also {alias}" for alias in aliases.split(", "))
        if name != "help":
            yield from _command([*words, name])


def describe() -> set[str]:
    """What the `kvmesh` on the PATH says of itself, and the variables that its libraries read."""
    lines = set(_command(["kvmesh"]))
    documented = "".join(page.read_text() for page in Path("docs").glob("*.md"))
    for directory in _SOURCES:
        for file in Path(directory).rglob("*.rs"):
            code = file.read_text().partition("#[cfg(test)]\nmod tests {")[0]
            names = re.findall(r'(?<!env = )"(KVMESH_[A-Z_]*[A-Z])"', code)
            lines |= {f"variable {name}" for name in names if name in documented}
    return lines
