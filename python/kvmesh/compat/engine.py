"""`mooncake.engine` on kvmesh's direct transfer. Failures are return codes, and their causes are
logged. A peer is `host:port`, and remote memory is an address in that peer."""

import contextlib
import ctypes
import enum
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from kvmesh._memory import Integers
from kvmesh._native import Pieces
from kvmesh.compat._addresses import bracketed, split_host
from kvmesh.compat._common import Reporter, choose_network, on_error, report, returning
from kvmesh.errors import ClosedError, KvmeshError, OverlapError, TimedOutError
from kvmesh.transfer import Engine, Region, Transfer

__all__ = ["Read", "TransferEngine", "TransferNotify", "TransferOpcode", "Write"]

_FAILED = -1
_TIMED_OUT = -2
_NOT_REGISTERED = -3
_OVERLAP = -7
_PROBE_TIMEOUT = "4s"


class TransferOpcode(enum.IntEnum):
    """Which way bytes go."""

    Read = 0
    Write = 1


Read, Write = TransferOpcode.Read, TransferOpcode.Write


@dataclass
class TransferNotify:
    """A message that reaches the peer after the bytes."""

    name: str = ""
    msg: str = ""


def _registration_failure(error: KvmeshError, *_: object, **__: object) -> int:
    return _OVERLAP if isinstance(error, OverlapError) else _FAILED


def _directed(method: Callable[..., int], opcode: TransferOpcode) -> Callable[..., int]:
    """The form of a transfer method that goes one way. Arguments after the fourth are hints."""

    def directed(self: object, *arguments: Any, nic_hint: str = "", **named: Any) -> int:
        return method(self, *arguments[:4], opcode=opcode, **named)

    return directed


class TransferEngine(Reporter):
    """Reads and writes the registered memory of other processes.

    kvmesh finds out by itself where memory is and how to reach it, so the `location` and
    `transport_hint` arguments are not needed.
    """

    TransferOpcode = TransferOpcode

    def __init__(self) -> None:
        self._started: Engine | None = None
        self._regions: dict[int, Region] = {}
        self._batches: dict[int, Transfer] = {}
        self._batch_ids = itertools.count(1)

    @property
    def _engine(self) -> Engine:
        if self._started is None:
            raise ClosedError("the transfer engine is not started; call initialize()")
        return self._started

    @returning(_FAILED)
    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str
    ) -> int:
        """Start listening. With `P2PHANDSHAKE` the port is a free one; otherwise peers use the
        name as given, so its port is taken."""
        host, port = split_host(local_hostname)
        listen = f"{host}:{0 if metadata_server == 'P2PHANDSHAKE' else port}"
        if self._started is None:
            self._started = Engine(listen, transport=choose_network(protocol, device_name))
        return 0

    @returning(_FAILED)
    def get_rpc_port(self) -> int:
        """Return the port that peers connect to."""
        return split_host(self._engine.address or "")[1]

    def get_engine(self) -> Self:
        """Return what `MooncakeDistributedStore.setup` takes as `engine`."""
        return self

    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int:
        """Let peers reach host or GPU memory. Returns -7 if it overlaps registered memory."""
        return self.batch_register_memory([buffer_addr], [capacity])

    @on_error(_registration_failure)
    def batch_register_memory(
        self, buffer_addresses: Sequence[int], capacities: Sequence[int], location: str = "*"
    ) -> int:
        """Register all of these ranges, or none."""
        if len(buffer_addresses) != len(capacities):
            return _FAILED
        with contextlib.ExitStack() as undo:
            regions = {
                address: undo.enter_context(self._engine.register(Pieces([address], capacity)))
                for address, capacity in zip(buffer_addresses, capacities, strict=True)
            }
            undo.pop_all()
        self._regions.update(regions)
        return 0

    @returning(_FAILED)
    def unregister_memory(self, buffer_addr: int) -> int:
        """Refuse peers, and return 0 once none can touch the memory."""
        if (region := self._regions.get(buffer_addr)) is None:
            return _NOT_REGISTERED
        region.close()
        self._regions.pop(buffer_addr, None)
        return 0

    def batch_unregister_memory(self, buffer_addresses: Sequence[int]) -> int:
        """Unregister each range, and return a failure's code if there is one."""
        return min(map(self.unregister_memory, buffer_addresses), default=0)

    @returning(0)
    def allocate_managed_buffer(self, length: int) -> int:
        """Return the address of new registered host memory, or 0."""
        region = self._engine.allocate(length)
        self._regions[region.address] = region
        return region.address

    def free_managed_buffer(self, buffer_addr: int, length: int) -> int:
        """Free what `allocate_managed_buffer` returned."""
        return self.unregister_memory(buffer_addr)

    def write_bytes_to_buffer(self, address: int, data: bytes | str, length: int) -> int:
        """Copy the first `length` bytes of `data` to a host address."""
        head = (data.encode() if isinstance(data, str) else data)[:length]
        ctypes.memmove(address, head, len(head))
        return 0

    def read_bytes_from_buffer(self, address: int, length: int) -> bytes:
        """Copy bytes from a host address."""
        return ctypes.string_at(address, length)

    @returning(0)
    def get_first_buffer_address(self, target_hostname: str) -> int:
        """Return the lowest address that a peer has registered, or 0."""
        regions = self._engine.peer(bracketed(target_hostname)).regions()
        return next((it.address for it in regions), 0)

    @returning(_FAILED)
    def send_probe(self, peer_server_name: str) -> int:
        """Return 0 if the peer answers."""
        self._engine.peer(bracketed(peer_server_name), timeout=_PROBE_TIMEOUT).ping()
        return 0

    @returning(_FAILED)
    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: Integers,
        peer_buffer_addresses: Integers,
        lengths: Integers,
        opcode: int,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
    ) -> int:
        """Move pieces, and return 0 once they have landed."""
        peer, local = self._engine.peer(bracketed(target_hostname)), Pieces(buffers, lengths)
        if len(local) > 0:
            (peer.write if opcode == Write else peer.read)(local, peer_buffer_addresses)
        if notify is not None:
            peer.notify(f"{notify.name}\0{notify.msg}".encode())
        return 0

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: int,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
    ) -> int:
        """Move one piece."""
        return self.batch_transfer_sync(
            target_hostname, [buffer], [peer_buffer_address], [length], opcode, notify
        )

    @returning(0)
    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: Integers,
        peer_buffer_addresses: Integers,
        lengths: Integers,
        opcode: int,
        transport_hint: str = "",
    ) -> int:
        """Start moving pieces, and return the batch's id, or 0."""
        peer = self._engine.peer(bracketed(target_hostname))
        submit = peer.submit_write if opcode == Write else peer.submit_read
        batch_id = next(self._batch_ids)
        self._batches[batch_id] = submit(Pieces(buffers, lengths), peer_buffer_addresses)
        return batch_id

    def transfer_submit_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Start writing one piece, and return the batch's id, or 0."""
        return self.batch_transfer_async(
            target_hostname, [buffer], [peer_buffer_address], [length], Write
        )

    transfer_sync_read = _directed(transfer_sync, Read)
    transfer_sync_write = _directed(transfer_sync, Write)
    batch_transfer_sync_read = _directed(batch_transfer_sync, Read)
    batch_transfer_sync_write = _directed(batch_transfer_sync, Write)
    batch_transfer_async_read = _directed(batch_transfer_async, Read)
    batch_transfer_async_write = _directed(batch_transfer_async, Write)
    batch_transfer_sync_read_arrays = batch_transfer_sync_read
    batch_transfer_sync_write_arrays = batch_transfer_sync_write
    batch_transfer_async_read_arrays = batch_transfer_async_read
    batch_transfer_async_write_arrays = batch_transfer_async_write

    def transfer_check_status(self, batch_id: int) -> int:
        """Return 0 while a batch runs. Then return 1, -1 for a failure or -2 for a timeout, and
        forget it."""
        transfer = self._batches.get(batch_id)
        return 0 if transfer is not None and not transfer.done() else self._finish(batch_id)

    def get_batch_transfer_status(self, batch_ids: Sequence[int]) -> int:
        """Wait for batches and forget them. Returns 0 if all succeeded."""
        return 0 if min(map(self._finish, batch_ids), default=1) == 1 else _FAILED

    def _finish(self, batch_id: int) -> int:
        if (transfer := self._batches.pop(batch_id, None)) is None:
            return _FAILED
        try:
            transfer.wait()
        except KvmeshError as error:
            report(error)
            return _TIMED_OUT if isinstance(error, TimedOutError) else _FAILED
        return 1

    @on_error(lambda *_: [])
    def get_notifies(self) -> list[TransferNotify]:
        """Take the messages that have arrived."""
        notifies = []
        while (notice := self._engine.next_notice(0)) is not None:
            name, _, message = notice.body.decode(errors="replace").partition("\0")
            notifies.append(TransferNotify(name, message))
        return notifies
