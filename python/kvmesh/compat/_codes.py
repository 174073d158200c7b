"""Mooncake's return codes for kvmesh's errors."""

from collections.abc import Callable, Sequence

from kvmesh import errors
from kvmesh.compat._common import P, on_error
from kvmesh.compat._link import OutageError

NO_SPACE = -200
INVALID = -600
NOT_FOUND = -704
HELD = -706
READ_LAPSED = -707
TRANSFER_FAILED = -800
MASTER_UNREACHABLE = -900

_CODES: dict[type, int] = {
    errors.NoSpaceError: NO_SPACE,
    errors.InvalidError: INVALID,
    errors.BufferTooSmallError: INVALID,
    errors.ClosedError: INVALID,
    errors.NotFoundError: NOT_FOUND,
    errors.HeldError: HELD,
    errors.UnavailableError: MASTER_UNREACHABLE,
    OutageError: MASTER_UNREACHABLE,
    errors.DeniedError: MASTER_UNREACHABLE,
    errors.BusyError: MASTER_UNREACHABLE,
    errors.TimedOutError: MASTER_UNREACHABLE,
}


def code(error: errors.KvmeshError, *_: object, **__: object) -> int:
    """The code for one error."""
    return _CODES.get(type(error), TRANSFER_FAILED)


def _each(
    error: errors.KvmeshError, _store: object, keys: Sequence[str], *_: object, **__: object
) -> list[int]:
    return [code(error)] * len(keys)


def one_code(method: Callable[P, int]) -> Callable[P, int]:
    """Make a method return a code where it would raise."""
    return on_error(code)(method)


def code_per_key(method: Callable[P, list[int]]) -> Callable[P, list[int]]:
    """Make a method whose first argument is `keys` return a code for each where it would raise."""
    return on_error(_each)(method)
