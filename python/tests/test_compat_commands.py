"""Mooncake's launch scripts. They use its default ports, so each has a network of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support import PATIENCE, python_command

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
PRELUDE = """
    import shlex, socket, subprocess, sys, urllib.error, urllib.request
    from mooncake.store import MooncakeDistributedStore
    from support import eventually

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    def start(command, port):
        subprocess.Popen(shlex.split(command))
        eventually(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)

    def fetch(url, method="GET", body=None):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(urllib.request.Request(url, body, method=method)).read()
        except urllib.error.HTTPError as error:
            return error.code
"""


def launch(script):
    """Run a script that must succeed, and return its standard error. Its children end with it."""
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs user, network and process namespaces")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
    done = subprocess.run(
        [*ISOLATED, *python_command(textwrap.dedent(PRELUDE) + textwrap.dedent(script))],
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
        cwd=Path(__file__).parent,
        env=os.environ | {"PATH": path},
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("token", ["", "a token for this test"])
def test_the_usual_commands_start_a_cluster_on_the_usual_ports(token, monkeypatch):
    monkeypatch.setenv("KVMESH_TOKEN", token)
    said = launch("""
        start("mooncake_master -eviction_ratio 0.1 --enable_http_metadata_server --enable_ha", 9003)
        segments = "http://127.0.0.1:9003/get_all_segments"
        eventually(lambda: fetch(segments) == b"")
        assert fetch("http://127.0.0.1:8080/metadata?key=a") == 404
        start("mooncake_client --global_segment_size '8 MB' --threads=4", 50052)
        assert eventually(lambda: fetch(segments)) == b"127.0.0.1:50052\\n"

        store, dummy = MooncakeDistributedStore(), MooncakeDistributedStore()
        assert store.setup({"local_hostname": "localhost", "global_segment_size": 0}) == 0
        assert dummy.setup_dummy(0, 0, "127.0.0.1:50052") == 0
        assert store.put("a", bytes(8 << 20)) == 0 and dummy.get_size("a") == 8 << 20
    """)
    for flag in ("eviction_ratio\n", "enable_ha; for failover", "threads\n"):
        assert f"ignoring --{flag}" in said
    assert ("listening on loopback" in said) == (not token)


def test_kvmeshs_own_default_port_comes_first():
    launch("""
        start("mooncake_master --rpc_port=50051 --metrics_port 9004", 9004)
        start("kvmesh master", 7460)
        store = MooncakeDistributedStore()
        assert store.setup({"local_hostname": "localhost"}) == 0 and store.put("a", b"x") == 0
        import kvmesh
        assert kvmesh.Client().get("a") == b"x"
    """)


def test_the_metadata_server_keeps_values():
    launch("""
        start("python -m mooncake.http_metadata_server --port 8081", 8081)
        url = "http://127.0.0.1:8081/metadata?key=a"
        assert [fetch(url, "PUT", b"{}"), fetch(url)] == [b"", b"{}"]
        assert [fetch(url, "DELETE"), fetch(url), fetch(url[:-1])] == [b"{}", 404, 400]
        assert subprocess.run(["mooncake_master", "--port=x"]).returncode == 2
    """)
