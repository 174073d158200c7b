"""Real clusters and child processes for the tests."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import kvmesh

PATIENCE = 60
REPOSITORY = Path(__file__).resolve().parents[2]


def value(key, size, version=0):
    """Bytes that depend on the key, the version and the offset."""
    return random.Random(f"{key}/{version}").randbytes(size)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return outcome


def free_address():
    """Below the ports that the kernel hands out, so that no other listener gets it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_768)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"


def has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def python_command(script, *arguments):
    return [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]


def run_python(script, *arguments, **environment):
    """Run a script that must succeed and keep quiet on standard error, and return its output."""
    done = subprocess.run(
        python_command(script, *arguments),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env=os.environ | {"KVMESH_LOG": "error"} | environment,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def pause(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)


class Processes:
    """A master and a store, each in a process of its own."""

    def __init__(self, memory="64MiB", *store_flags):
        self.address = free_address()
        self._children = []
        self._arguments = {
            "master": ["--listen", self.address],
            "store": ["--master", self.address, "--memory", memory, *store_flags],
        }
        self.master, self.store = self._start("master"), self._start("store")

    def restart(self, name):
        """Replace a master or store that has been killed."""
        getattr(self, name).wait()
        setattr(self, name, self._start(name))

    def _start(self, name):
        command = [sys.executable, "-m", "kvmesh", name, *self._arguments[name]]
        self._children.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        return self._children[-1]

    def __enter__(self):
        try:
            with kvmesh.Client(self.address, wait=False, timeout=PATIENCE) as client:
                eventually(lambda: client.status()["stores"])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for child in self._children:
            child.kill()
            child.wait()

    def kill_store(self):
        self.store.kill()
        self.store.wait()
