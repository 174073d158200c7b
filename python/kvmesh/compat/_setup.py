"""The life of a `MooncakeDistributedStore`: set-up, buffers, health and closing."""

from collections.abc import Mapping
from typing import Any

from kvmesh import _native
from kvmesh._client import Client
from kvmesh._native import Pieces
from kvmesh._settings import text
from kvmesh.compat._codes import one_code
from kvmesh.compat._common import choose_network, log, split_host
from kvmesh.errors import ClosedError, InvalidError, KvmeshError

_HEALTH_TIMEOUT = "2s"
_DEFAULT_SEGMENT = "16MiB"


class Connection:
    """The calls that concern no key."""

    def __init__(self) -> None:
        self._connected: Client | None = None
        self._hostname = ""

    @property
    def _client(self) -> Client:
        if self._connected is None:
            raise ClosedError("the store is not set up, or is closed; call setup()")
        return self._connected

    def setup(
        self,
        local_hostname: str | Mapping[str, Any] | None = None,
        metadata_server: str = "",
        global_segment_size: int | str = _DEFAULT_SEGMENT,
        local_buffer_size: int | str = 0,
        protocol: str = "tcp",
        rdma_devices: str = "",
        master_server_addr: str = "",
        engine: object = None,
        enable_ssd_offload: bool = False,
        ssd_offload_path: str = "",
        tenant_id: str = "default",
        enable_client_http_server: bool = False,
        client_http_port: int = 0,
        *,
        config: Mapping[str, Any] | None = None,
        master_server_address: str = "",
        device_name: str = "",
    ) -> int:
        """Connect, and lend `global_segment_size`. One dict can stand for all the arguments.

        kvmesh needs no metadata server and no staging buffer.
        """
        if isinstance(local_hostname, Mapping):
            config = local_hostname
        return self._connect(
            config
            if config is not None
            else {
                "local_hostname": local_hostname,
                "global_segment_size": global_segment_size,
                "protocol": protocol,
                "rdma_devices": rdma_devices or device_name,
                "master_server_addr": master_server_addr or master_server_address,
                "enable_ssd_offload": enable_ssd_offload,
                "enable_client_http_server": enable_client_http_server,
                "tenant_id": tenant_id,
            }
        )

    def setup_dummy(self, mem_pool_size: int, local_buffer_size: int, server_address: str) -> int:
        """Connect to the master at `server_address`, and lend nothing."""
        return self.setup("127.0.0.1", "", 0, 0, "", "", server_address)

    @one_code
    def _connect(self, config: Mapping[str, Any]) -> int:
        def given(*names: str, default: str = "") -> str:
            values = (config.get(name) for name in names)
            return next((text(value) for value in values if value not in (None, "")), default)

        if self._connected is not None:
            raise InvalidError("the store is already set up; close it first")
        if not (hostname := given("local_hostname")):
            raise InvalidError("local_hostname is missing; give the address that peers can reach")
        for switch, instead in (
            ("enable_ssd_offload", "`kvmesh store --disk`"),
            ("enable_client_http_server", "`kvmesh master --http`"),
        ):
            if _native.switch(switch, given(switch, default="false")):
                log.warning("kvmesh ignores %s; use %s", switch, instead)
        host, port = split_host(hostname)
        tenant = given("tenant_id", default="default")
        lent = given("global_segment_size", default=_DEFAULT_SEGMENT)
        memory = _native.size("global_segment_size", lent)
        devices = given("rdma_devices", "device_name")

        def connect(port: int) -> Client:
            return Client(
                given("master_server_addr", "master_server_address") or None,
                memory=memory,
                listen=f"{host}:{port}" if memory else None,
                namespace=None if tenant == "default" else tenant,
                transport=choose_network(given("protocol", default="tcp"), devices),
            )

        try:
            self._connected = connect(port)
        except InvalidError:
            if port == 0:
                raise
            # Ranks share one name, and SGLang passes the port of its own transfer engine.
            self._connected = connect(0)
        self._hostname = self._connected.store_address or hostname
        return 0

    def get_hostname(self) -> str:
        """Return this store's name, which `ReplicateConfig.preferred_segment` takes."""
        return self._hostname

    def health_check(self) -> int:
        """Return 0 if healthy, 1 if not set up or closed, and 2 if no master answers."""
        try:
            self._client.with_options(timeout=_HEALTH_TIMEOUT).ping()
        except ClosedError:
            return 1
        except KvmeshError:
            return 2
        return 0

    @one_code
    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        """Make host or GPU memory faster to use. Buffers also work without this."""
        self._client.register(Pieces([buffer_ptr], size))
        return 0

    @one_code
    def unregister_buffer(self, buffer_ptr: int) -> int:
        """Undo `register_buffer`."""
        self._client.unregister(Pieces([buffer_ptr], 0))
        return 0

    def close(self) -> int:
        """Disconnect. The memory that it lent leaves the pool, with the objects in it."""
        client, self._connected = self._connected, None
        if client is not None:
            client.close()
        return 0
