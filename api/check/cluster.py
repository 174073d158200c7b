"""JSON fields, HTTP routes and metrics, as a running cluster shows them."""

import json
import re
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import kvmesh

_ROUTES = ["/", "/healthz", "/metrics", "/readyz", "/status.json"]
# In this order, so that no list in an answer is empty and no field is null.
_COMMANDS = [
    "namespace quota default 1GiB",
    "put k trace --ttl 1h --replicas 2",
    "get k --output value",
    "stat k",
    "stat absent",
    "ls",
    "pin soft k absent",
    "expire 2h k absent",
    "replay trace",
    "simulate trace --capacity-blocks 2",
    "namespace list",
    "doctor",
    "top --count 1 --interval 100ms",
    "status",
    "member transfer 1",
]
_LAST_COMMANDS = [
    "rm k absent",
    "namespace clear default --yes",
    "node drain b",
    "node remove b --yes",
    "bench --suite host --transport shm --working-set 32MiB --rounds 1",
    "demo",
]
# Queries select by the values of these.
_ENUMERATED_LABELS = {"direction", "operation", "reason", "role", "state", "tier"}
_TYPES = {
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def _fields(path: str, value: object) -> Iterator[str]:
    """Each path into a JSON value, and its type unless it is null."""
    yield path if value is None else f"{path}: {_TYPES[type(value)]}"
    if isinstance(value, dict):
        for name, field in value.items():
            yield from _fields(f"{path}.{name}", field)
    elif isinstance(value, list):
        for element in value:
            yield from _fields(f"{path}[]", element)


def _metrics(server: str, text: str) -> Iterator[str]:
    """Each family's type, and each series' name with the names of its labels."""
    for line in text.splitlines():
        if line.startswith("# TYPE "):
            yield f"{server} {line.removeprefix('# TYPE ').replace(' ', ': ')}"
        elif sample := re.match(r"\w+", line):
            yield f"{server} {sample[0]}"
            for label, value in re.findall(r'[{,](\w+)="(.*?)"', line):
                shown = f"{label}={value}" if label in _ENUMERATED_LABELS else label
                yield f"{server} {sample[0]} {{{shown}}}"


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def _start(stack: ExitStack, command: str, directory: str) -> str:
    """Start a server, and return its address once it is ready."""
    words = ["kvmesh", *command.split()]
    log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    server = subprocess.Popen(words, cwd=directory, stdout=subprocess.PIPE, stderr=log)
    stack.enter_context(server)
    stack.callback(server.kill)
    assert server.stdout
    ready = server.stdout.readline().decode()
    if not ready:
        log.seek(0)
        raise SystemExit(f"`kvmesh {command}` did not start: {log.read()}")
    return ready.split()[-1]


def _report(command: str, master: str, directory: str) -> Iterator[str]:
    words = command.split()
    cluster = [] if words[0] in ("bench", "demo", "simulate") else ["--master", master]
    # A missing key fails the command, which still reports.
    done = subprocess.run(
        ["kvmesh", *words, "--json", *cluster], cwd=directory, capture_output=True, timeout=300
    )
    if not done.stdout:
        raise SystemExit(f"`kvmesh {command}` printed no JSON: {done.stderr.decode()}")
    name = " ".join(words[: 2 if words[0] in ("member", "namespace", "node") else 1])
    return _fields(f"kvmesh {name} $", json.loads(done.stdout))


def describe() -> dict[str, set[str]]:
    """Run a master and two stores on loopback, and note all that they answer."""
    fields, routes, metrics = set[str](), set[str](), set[str]()
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        Path(directory, "trace").write_text('{"hash_ids": [1, 2]}\n' * 2)
        http = {"master": _free_address(), "store": _free_address()}
        flags = "--listen 127.0.0.1:0 --data-dir log --suspect-after 1m --lost-after 2m"
        master = _start(stack, f"master {flags} --http {http['master']}", directory)
        store = f"store --master {master} --memory 16MiB --label rack=r --transport shm,tcp"
        _start(stack, f"{store} --host a --disk disk=16MiB --http {http['store']}", directory)
        _start(stack, f"{store} --host b", directory)

        client = stack.enter_context(kvmesh.Client(master, transport="shm"))
        client.put("moved", b"bytes")
        client.get("moved")
        # Clients report their traffic in the background.
        deadline = time.monotonic() + 60
        while not any("shm" in name for name in client.status()["counters"]):
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
        fields.update(*(_report(command, master, directory) for command in _COMMANDS))
        fields.update(_fields("Client.status() $", client.status()))

        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for server, address in http.items():
            for route in _ROUTES:
                try:
                    response = stack.enter_context(direct.open(f"http://{address}{route}"))
                except urllib.error.HTTPError:
                    continue
                routes.add(f"{server} GET {route}: {response.headers.get_content_type()}")
                if route == "/metrics":
                    metrics.update(_metrics(server, response.read().decode()))
                elif route.endswith(".json"):
                    fields.update(_fields(f"GET {route} $", json.load(response)))
        fields.update(*(_report(command, master, directory) for command in _LAST_COMMANDS))
    return {"json": fields, "http": routes, "metrics": metrics}
