"""What the tests of KV events share: a replicated pool on named hosts, and Dynamo's indexer."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.request

import pytest

import kvmesh
from support import PATIENCE, eventually, free_address, has_only_loopback

needs_indexer = pytest.mark.skipif(
    "HOSTS_DYNAMO_DIR" not in os.environ or not has_only_loopback(),
    reason="needs Dynamo, and a network of its own as it binds all of it: run scripts/test-hosts",
)


@contextlib.contextmanager
def running(module, *arguments, **variables):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, env=os.environ | variables
    ) as process:
        try:
            yield process
        finally:
            process.kill()


class Pool:
    """Three masters, and a store for each host."""

    def __init__(self, stack, folder, memory, hosts):
        self._stack, self._memory = stack, memory
        addresses = {number: free_address() for number in (1, 2, 3)}
        peers = ",".join(f"{number}={address}" for number, address in addresses.items())
        self.address = ",".join(addresses.values())
        self._masters = {
            it: self._start("master", f"--id={it}", f"--peers={peers}", f"--data-dir={folder}/{it}")
            for it in addresses
        }
        self.stores = {host: self.start_store(host) for host in hosts}
        self.client = stack.enter_context(kvmesh.Client(self.address, timeout=PATIENCE))
        eventually(lambda: len(self.client.status()["stores"]) == len(hosts))

    def _start(self, *arguments):
        return self._stack.enter_context(running("kvmesh", *arguments))

    def start_store(self, host):
        flags = [f"--master={self.address}", f"--memory={self._memory}", f"--host={host}"]
        return self._start("store", *flags)

    def kill_leader(self):
        masters = self.client.status()["masters"]
        self._masters[next(it["id"] for it in masters if it["role"] == "leader")].kill()


class Indexer:
    """`python -m dynamo.indexer`, for one engine."""

    def __init__(self, stack, endpoint, block_tokens):
        self._address = free_address()
        flags = [f"--port={self._address.split(':')[1]}", f"--block-size={block_tokens}"]
        flags += [f"--workers=1={endpoint}"]
        path = os.environ["HOSTS_DYNAMO_DIR"]
        stack.enter_context(running("dynamo.indexer", *flags, PYTHONPATH=path))
        eventually(self._is_subscribed)

    def _ask(self, route, body=None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://{self._address}/{route}", data, headers)
        with urllib.request.urlopen(request, timeout=PATIENCE) as response:
            return json.load(response)

    def _is_subscribed(self):
        with contextlib.suppress(OSError):
            return self._ask("workers")[0]["status"] == "active"

    def credit(self, tokens):
        """The tokens that it believes the engine has in GPU memory, and those in any tier."""
        answer = self._ask("query", {"token_ids": tokens, "model_name": "default"})
        instance = answer["instances"].get("1", {})
        return instance.get("gpu", 0), instance.get("longest_matched", 0)
