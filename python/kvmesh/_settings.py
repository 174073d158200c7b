"""Settings become text, so that Python goes through the same parsers as flags and variables."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import TypeAlias, TypedDict

from kvmesh import _native

Size: TypeAlias = int | str
"""Bytes, or text such as "4GiB"."""

Duration: TypeAlias = float | str | timedelta
"""Seconds, or text such as "250ms"."""


class EngineSettings(TypedDict, total=False):
    """What every endpoint takes. One left out, or None, comes from its `KVMESH_*` variable."""

    token: str | None
    token_file: str | PathLike[str] | None
    insecure: bool | str | None
    tls_cert: str | PathLike[str] | None
    tls_key: str | PathLike[str] | None
    tls_ca: str | PathLike[str] | None
    tls_name: str | None
    tls_optional: bool | str | None
    transport: str | Sequence[str] | None
    timeout: Duration | None
    advertise: str | None


class Settings(EngineSettings, total=False):
    """What a client takes. `listen`, `advertise` and the last three concern its store."""

    namespace: str | None
    host: str | None
    hold: Duration | None
    listen: str | None
    memory_dir: str | PathLike[str] | None
    team: str | None
    numa: bool | str | None


def text(value: object) -> str:
    """A setting as a user would write it."""
    if isinstance(value, timedelta):
        return str(value.total_seconds())
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value)


def texts(settings: Mapping[str, object]) -> dict[str, str]:
    """Those settings that have a value."""
    return {field: text(value) for field, value in settings.items() if value is not None}


def duration(field: str, value: Duration | None) -> timedelta | None:
    """Parse a duration, if there is one. An error names `field`."""
    return None if value is None else _native.duration(field, text(value))
