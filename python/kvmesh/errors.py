"""What can go wrong. Each message names the cause and, where there is one, the remedy."""


class KvmeshError(Exception):
    """The base of all the others."""


class NotFoundError(KvmeshError, KeyError):
    """No object has the key."""

    # KeyError would show the message in quotes.
    __str__ = Exception.__str__


class InvalidError(KvmeshError, ValueError):
    """An argument or a setting is wrong, or past a limit."""


class BufferTooSmallError(InvalidError):
    """The target is shorter than the object."""


class OverlapError(InvalidError):
    """The memory overlaps a region that is already registered."""


class NoSpaceError(KvmeshError):
    """The pool cannot take the object, or not with that many replicas."""


class HeldError(KvmeshError):
    """A lookup holds the object."""


class UnavailableError(KvmeshError, ConnectionError):
    """No master is serving."""


class DeniedError(KvmeshError, PermissionError):
    """The other side has another token or an incompatible version."""


class TransferError(KvmeshError):
    """The bytes could not be moved."""


class RevokedError(TransferError):
    """The peer has revoked this engine. See `Peer.resume`."""


class TimedOutError(KvmeshError, TimeoutError):
    """The deadline passed. A write may or may not have happened."""


class CancelledError(KvmeshError):
    """The call was cancelled. A write may or may not have happened."""


class BusyError(KvmeshError):
    """Too much is under way; try again later."""


class ClosedError(KvmeshError):
    """The client or engine is closed, or was inherited through a fork."""
