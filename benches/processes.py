"""The child processes of a benchmark, and the network namespace that keeps them private."""

import contextlib
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import IO, Any

KVMESH = [sys.executable, "-m", "kvmesh"]
START_SECONDS = 60
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def isolate(inside: bool) -> None:
    """Start again in a new network namespace or, once inside, bring its loopback up."""
    if not inside:
        again = [sys.executable, *sys.argv, "--isolated"]
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", *again])
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def free_port() -> int:
    """A loopback port that nothing listens on."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


class Processes(contextlib.ExitStack):
    """Leaving it ends the processes, and their children."""

    def __init__(self, log: IO[bytes]) -> None:
        super().__init__()
        self.log = log

    def spawn(
        self,
        command: Sequence[Any],
        variables: dict[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> subprocess.Popen[bytes]:
        """Start a process that writes to the log."""
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | (variables or {}),
            stdout=self.log,
            stderr=self.log,
            pass_fds=descriptors,
            process_group=0,
        )
        self.callback(process.wait)
        self.callback(_kill_group, process.pid)
        return process

    def kvmesh_master(self, python: str) -> str:
        """Start the master that this Python has, and return its address."""
        port = free_port()
        self.spawn([python, "-m", "kvmesh", "master", "--listen", f"127.0.0.1:{port}"])
        return self._await_master(port)

    def mooncake_master(self, python: str) -> str:
        """The same for Mooncake."""
        port, find = free_port(), "import mooncake; print(mooncake.__path__[0])"
        folder = subprocess.check_output([python, "-c", find], text=True).strip()
        flags = [f"--rpc_port={port}", f"--metrics_port={free_port()}", "--rpc_thread_num=1"]
        flags += ["--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1"]
        self.spawn([f"{folder}/mooncake_master", *flags, "--enable_metric_reporting=false"])
        return self._await_master(port)

    def _await_master(self, port: int) -> str:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return f"127.0.0.1:{port}"
            time.sleep(0.05)
        raise SystemExit(f"a master did not start; see {self.log.name}")
