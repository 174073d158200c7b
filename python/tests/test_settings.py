"""Python's settings mean what the same text means in a flag or a variable."""

import subprocess
import sys
from datetime import timedelta

import pytest

import kvmesh
from kvmesh.compat.store import MooncakeDistributedStore
from kvmesh.connectors._cache import Cache
from support import eventually, free_address


def capacity(client):
    return [store["capacity_bytes"] for store in client.status()["stores"]]


def capacity_by_flag(text):
    address, command = free_address(), [sys.executable, "-m", "kvmesh"]
    with subprocess.Popen([*command, "up", "--listen", address, "--memory", text]) as server:
        try:
            with kvmesh.Client(address, wait=False) as client:
                return eventually(lambda: capacity(client))
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("text", "size"),
    [("4MB", 4_000_000), ("4MiB", 4 << 20), ("4 mb", 4_000_000), ("1.5M", 1_500_000)],
)
def test_sizes_agree_with_the_command_line(text, size):
    with kvmesh.embedded(text) as by_text, kvmesh.embedded(size) as by_number:
        assert capacity(by_text) == capacity(by_number) == capacity_by_flag(text)


@pytest.mark.parametrize(
    ("field", "wrong"),
    [
        ("memory", -1),
        ("memory", "false"),
        ("memory", True),
        ("timeout", "soon"),
        ("hold", timedelta(seconds=-1)),
        ("insecure", "flase"),
        ("transport", "carrier pigeon"),
        ("master", "no-port"),
        ("token_file", "/no/such/file"),
        ("namespase", "misspelt"),
    ],
)
def test_an_error_names_the_field(cluster, field, wrong):
    settings = {"master": cluster.address, field: wrong}
    for connect in (lambda: kvmesh.Client(**settings), lambda: Cache(settings)):
        with pytest.raises(kvmesh.InvalidError, match=field):
            connect()


def test_the_drop_in_logs_the_field_behind_its_code(cluster, caplog, monkeypatch):
    monkeypatch.setattr("kvmesh.compat._common._last_logged", {})
    config = {"local_hostname": "localhost", "master_server_addr": cluster.address}
    assert MooncakeDistributedStore().setup(config | {"global_segment_size": "-1"}) == -600
    assert "global_segment_size" in caplog.text


def test_the_word_false_does_not_allow_listening_without_a_token():
    with pytest.raises(kvmesh.KvmeshError, match="KVMESH_TOKEN"):
        kvmesh.transfer.Engine("0.0.0.0:0", insecure="false")


def test_arguments_override_variables(cluster, monkeypatch):
    monkeypatch.setenv("KVMESH_MASTER", cluster.address)
    monkeypatch.setenv("KVMESH_NAMESPACE", "from-variable")
    with kvmesh.Client() as plain, kvmesh.Client(namespace="from-argument") as explicit:
        assert (plain.namespace, explicit.namespace) == ("from-variable", "from-argument")
    monkeypatch.setenv("KVMESH_HOLD", "ages")
    with pytest.raises(kvmesh.InvalidError, match="KVMESH_HOLD"):
        kvmesh.Client()


def test_a_token_file_from_any_editor_admits_and_a_wrong_token_does_not(tmp_path):
    path = tmp_path / "token"
    path.write_bytes(b"\xef\xbb\xbfsecret\r\n\r\n")
    with kvmesh.LocalCluster("1MiB", token="secret") as cluster:
        with kvmesh.Client([cluster.address], token_file=path) as client:
            assert client.put("a", b"x")
        with pytest.raises(kvmesh.DeniedError, match="token"):
            kvmesh.Client(cluster.address, token="guess")
        with pytest.raises(kvmesh.DeniedError, match="token"):
            Cache({"master": cluster.address, "lookup_timeout": 60})
