"""Mooncake's commands, which start kvmesh's equivalents."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator

from kvmesh import __main__, _native
from kvmesh.compat._addresses import MOONCAKE_MASTER, masters, publish_masters, split_host
from kvmesh.compat._common import choose_network, size
from kvmesh.compat._metadata import MetadataServer
from kvmesh.errors import InvalidError, KvmeshError

_GROUP = "for failover, run `kvmesh master --peers`"
_DISK = "use `kvmesh store --disk`"
_INSTEAD = {
    "config_path": "pass its settings as flags",
    "default_kv_lease_ttl": "set KVMESH_HOLD in the clients",
    "enable_ha": _GROUP,
    "enable_offload": _DISK,
    "enable_snapshot": "set KVMESH_DATA_DIR",
    "etcd_endpoints": _GROUP,
    "root_fs_dir": _DISK,
}


def _say(text: str) -> None:
    print(f"kvmesh: {text}", file=sys.stderr, flush=True)


def _parse(defaults: dict[str, str]) -> dict[str, str]:
    """Read the command line as gflags does, and name each flag that is not in `defaults`."""
    flags, words = dict(defaults), sys.argv[1:]
    while words:
        if not (word := words.pop(0)).startswith("-"):
            _say(f"ignoring {word!r}")
            continue
        name, equals, value = word.lstrip("-").partition("=")
        name = name.replace("-", "_")
        if name in ("h", "help"):
            print("These flags have an effect; any other is named and ignored.")
            print("\n".join(f"  --{flag}={default}" for flag, default in defaults.items()))
            sys.exit(0)
        if name == "version":
            sys.exit(__main__.main(["--version"]))
        if defaults.get(name.removeprefix("no")) == "false" and not equals:
            name, value = name.removeprefix("no"), str(name in defaults)
        elif not equals and words and not words[0].startswith("-"):
            value = words.pop(0)
        elif not equals and name in defaults:
            raise InvalidError(f"--{name} needs a value")
        if name in defaults:
            flags[name] = value
        else:
            _say("; ".join(filter(None, (f"ignoring --{name}", _INSTEAD.get(name)))))
    return flags


def _port(flags: dict[str, str], name: str) -> int:
    if not flags[name].isdecimal() or int(flags[name]) > 65535:
        raise InvalidError(f"--{name}: {flags[name]!r} is not a port")
    return int(flags[name])


def _host(given: str) -> str:
    """Mooncake listens everywhere by default. kvmesh does so only with a token, or if told to."""
    if given:
        return split_host(given)[0]
    insecure = _native.switch("KVMESH_INSECURE", os.environ.get("KVMESH_INSECURE") or "false")
    if insecure or os.environ.get("KVMESH_TOKEN") or os.environ.get("KVMESH_TOKEN_FILE"):
        return "0.0.0.0"
    _say("listening on loopback; for other hosts, set KVMESH_TOKEN or KVMESH_INSECURE=1")
    return "127.0.0.1"


@contextlib.contextmanager
def _exiting_on_error() -> Iterator[None]:
    try:
        yield
    except (KvmeshError, OSError) as error:
        _say(f"cannot start: {error}")
        sys.exit(2)


@_exiting_on_error()
def master() -> int:
    """`mooncake_master` as `kvmesh master`."""
    flags = _parse(
        {
            "port": "50051",
            "rpc_port": "0",
            "rpc_address": "",
            "metrics_port": "9003",
            "metrics_host": "",
            "client_ttl": "",
            "enable_http_metadata_server": "false",
            "http_metadata_server_host": "",
            "http_metadata_server_port": "8080",
        }
    )
    host = _host(flags["rpc_address"])
    if _native.switch("--enable_http_metadata_server", flags["enable_http_metadata_server"]):
        server = MetadataServer(
            flags["http_metadata_server_host"] or host, _port(flags, "http_metadata_server_port")
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
    arguments = [
        f"--listen={host}:{_port(flags, 'rpc_port') or _port(flags, 'port')}",
        f"--http={_host(flags['metrics_host'] or host)}:{_port(flags, 'metrics_port')}",
    ]
    if flags["client_ttl"]:
        arguments.append(f"--lost-after={flags['client_ttl']}s")
    return __main__.main(["master", *arguments])


@_exiting_on_error()
def client() -> int:
    """`mooncake_client` as `kvmesh store`."""
    flags = _parse(
        {
            "master_server_address": os.environ.get("KVMESH_MASTER") or MOONCAKE_MASTER,
            "global_segment_size": "4GB",
            "host": "",
            "port": "50052",
            "protocol": "tcp",
            "device_names": "",
            "enable_http_server": "false",
            "http_port": "9300",
        }
    )
    host, port = _host(flags["host"]), _port(flags, "port")
    addresses = masters(flags["master_server_address"] or MOONCAKE_MASTER) or MOONCAKE_MASTER
    # Mooncake's units are powers of 1024.
    lent = re.sub(r"(?i)([kmgt])b?$", r"\1iB", flags["global_segment_size"].strip())
    arguments = [
        f"--master={addresses}",
        f"--memory={size('--global_segment_size', lent)}",
        f"--listen={host}:{port}",
    ]
    if transports := choose_network(flags["protocol"], flags["device_names"]):
        arguments.append(f"--transport={transports}")
    if _native.switch("--enable_http_server", flags["enable_http_server"]):
        arguments.append(f"--http={host}:{_port(flags, 'http_port')}")
    if port:
        publish_masters(port, addresses)
    return __main__.main(["store", *arguments])


@_exiting_on_error()
def metadata_server() -> int:
    """`mooncake_http_metadata_server`."""
    flags = _parse({"host": "", "port": "8080"})
    with MetadataServer(_host(flags["host"]), _port(flags, "port")) as server:
        _say(f"serving /metadata on port {server.server_port}; kvmesh itself does not need it")
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()
    return 0
