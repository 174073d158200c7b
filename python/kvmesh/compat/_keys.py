"""Mooncake's keys are bytes, and a string stands for its UTF-8. kvmesh's are text."""

from collections.abc import Sequence
from typing import TypeAlias, cast

from kvmesh.errors import KvmeshError, NotFoundError

_MISSING = NotFoundError("the key is empty")

Key: TypeAlias = str | bytes | bytearray
Keys: TypeAlias = Sequence[Key]


def key_text(key: Key) -> str:
    """The key under which kvmesh keeps it."""
    if not isinstance(key, bytes | bytearray):
        return key
    try:
        return key.decode()
    except UnicodeDecodeError:
        return f"\0bytes:{key.hex()}"


def key_texts(keys: Keys) -> Sequence[str]:
    """`key_text` of each, without a call for each in the usual case."""
    texts = cast(Sequence[str], keys)
    try:
        # The quickest way to check that all are strings.
        "".join(texts)
    except TypeError:
        return list(map(key_text, keys))
    return texts


def empty_keys_missing(
    keys: Sequence[str], errors: dict[int, KvmeshError]
) -> dict[int, KvmeshError]:
    """To Mooncake's reads and removals an empty key is a miss, where kvmesh calls it a mistake."""
    return {at: error if keys[at] else _MISSING for at, error in errors.items()}
