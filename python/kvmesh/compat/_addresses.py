"""Addresses as Mooncake's callers write them."""

import contextlib
import ipaddress
import os
import socket
import threading

from kvmesh.errors import InvalidError

MOONCAKE_MASTER = "127.0.0.1:50051"
_KVMESH_MASTER = "127.0.0.1:7460"
_LOCAL_TIMEOUT = 1.0


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def _is_local(host: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host.strip("[]"), 0))
    except OSError:
        return False
    return True


def bracketed(name: str) -> str:
    """`host:port` as kvmesh writes it. The last colon starts the port, also after an IPv6 host."""
    host, _, port = name.strip().rpartition(":")
    return f"[{host}]:{port}" if _is_ipv6(host) else name


def split_host(name: str) -> tuple[str, int]:
    """Split a local `host` or `host:port`. An IPv6 host comes back in brackets, and no port as 0.

    `fd00::1:2` reads both ways, and is a host alone if this machine has that address.
    """
    host, _, port = bracketed(name).rpartition(":")
    has_port = port.isdecimal() and (":" not in host or host.startswith("["))
    if _is_ipv6(name) and (not has_port or _is_local(name)):
        return f"[{name}]", 0
    return (host, int(port)) if host and has_port else (name, 0)


def masters(given: str) -> str | None:
    """The masters to dial for Mooncake's `master_server_addr`. None leaves it to the variable."""
    if "://" in given:
        raise InvalidError(
            f"the master {given!r} is a URL, but kvmesh's masters elect a leader by themselves; "
            "list them with commas, such as 10.0.0.1:50051,10.0.0.2:50051"
        )
    if given or os.environ.get("KVMESH_MASTER"):
        return ",".join(map(bracketed, given.split(","))) or None
    # Programs rely on either default. One that listens is taken alone, as the two may be
    # different clusters.
    defaults = (_KVMESH_MASTER, MOONCAKE_MASTER)
    for default in defaults:
        with contextlib.suppress(OSError):
            socket.create_connection(split_host(default), _LOCAL_TIMEOUT).close()
            return default
    return ",".join(defaults)


def _socket_name(port: int) -> str:
    return f"\0kvmesh-mooncake-client-{port}"


def publish_masters(port: int, addresses: str) -> None:
    """Tell `masters_behind` on this host which masters the `mooncake_client` on `port` uses."""
    listener = socket.create_server(_socket_name(port), family=socket.AF_UNIX)

    def serve() -> None:
        while True:
            with listener.accept()[0] as caller, contextlib.suppress(OSError):
                caller.sendall(addresses.encode())

    threading.Thread(target=serve, daemon=True).start()


def masters_behind(address: str) -> str:
    """The masters of the local `mooncake_client` at `address`, or else `address` itself."""
    host, port = split_host(address)
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as asking:
        asking.settimeout(_LOCAL_TIMEOUT)
        asking.connect(_socket_name(port))
        if _is_local(host):
            with asking.makefile() as answer:
                return answer.read()
    return address
