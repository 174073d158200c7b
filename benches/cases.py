"""What is measured, and under which settings."""

from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20


class Case(NamedTuple):
    """A batch shape. A key's pieces lie far apart, as the layers of a paged KV cache do."""

    title: str
    piece_bytes: int
    pieces_per_key: int
    keys_per_call: int
    unit: str = "GB/s"
    most_keys: int | None = None


HOST_CASES = {
    "64k": Case("64 KiB x 128", 64 * KIB, 1, 128),
    "1m": Case("1 MiB x 32", MIB, 1, 32),
    "32m": Case("32 MiB x 4", 32 * MIB, 1, 4),
    "paged": Case("16 keys x 64 pieces x 32 KiB", 32 * KIB, 64, 16),
    "small": Case("4 KiB x 128", 4 * KIB, 1, 128, "keys/s", most_keys=16_384),
    "single": Case("One 4 KiB key", 4 * KIB, 1, 1, "µs", most_keys=2000),
}
GPU_CASES = {
    "gpu32k": Case("GPU pages of 32 KiB", 32 * KIB, 32, 512),
    "gpu256k": Case("GPU pages of 256 KiB", 256 * KIB, 32, 64),
}
CASES = HOST_CASES | GPU_CASES


class Path(NamedTuple):
    """One of kvmesh's paths, and the mode in which Mooncake is fastest at the same job."""

    title: str
    kvmesh_variables: dict[str, str]
    mooncake_variables: dict[str, str]
    mooncake_lends: bool = False


_TUNED = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_LANES_PER_PEER": "16",
    "MC_TCP_SLICE_SIZE": str(MIB),
    "MC_RPC_CLIENT_IO_THREADS": "1",
    "MC_STORE_CLIENT_METRIC": "0",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
_OWN_SEGMENT = {"MC_STORE_MEMCPY": "1", "MC_STORE_PIN_MEMORY_MAX_BYTES": str(1 << 40)}

PATHS = {
    "shm": Path(
        "shm to a store process, against Mooncake's own segment", {}, _TUNED | _OWN_SEGMENT, True
    ),
    "tcp": Path("tcp, against Mooncake's tuned TCP", {"KVMESH_TRANSPORT": "tcp"}, _TUNED),
    "direct": Path("To another process's GPU buffer", {}, _TUNED | {"MC_INTRANODE_NVLINK": "1"}),
}
