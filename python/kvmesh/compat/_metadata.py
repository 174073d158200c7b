"""Mooncake's HTTP metadata service. kvmesh reads nothing from it, but scripts wait for it."""

import socket
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

# Its callers prove no token, so what they can make it keep is bounded.
_MAX_VALUE_BYTES = 64 << 10
_MAX_KEYS = 1024


class MetadataServer(ThreadingHTTPServer):
    """GET, PUT and DELETE of `/metadata?key=KEY`."""

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.values: dict[str, bytes] = {}
        self.lock = threading.Lock()
        super().__init__((host.strip("[]"), port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: MetadataServer
    timeout = 5

    def _answer(self) -> tuple[HTTPStatus, bytes]:
        url, values = urlsplit(self.path), self.server.values
        key, length = parse_qs(url.query).get("key", [""])[0], self.headers["Content-Length"] or "0"
        if url.path != "/metadata":
            return HTTPStatus.NOT_FOUND, b"the only route is /metadata"
        if not key or not length.isdecimal():
            return HTTPStatus.BAD_REQUEST, b"give a key, and a length for any body"
        if self.command != "PUT":
            value = values.get(key) if self.command == "GET" else values.pop(key, None)
            return (
                (HTTPStatus.NOT_FOUND, b"no such key") if value is None else (HTTPStatus.OK, value)
            )
        if int(length) > _MAX_VALUE_BYTES:
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, b"a value may have 64 KiB"
        value = self.rfile.read(int(length))
        with self.server.lock:
            if key not in values and len(values) >= _MAX_KEYS:
                return HTTPStatus.INSUFFICIENT_STORAGE, b"1,024 keys are the limit; delete some"
            values[key] = value
        return HTTPStatus.OK, b""

    def _respond(self) -> None:
        status, body = self._answer()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_DELETE = _respond

    def log_message(self, *_: object) -> None:
        pass
