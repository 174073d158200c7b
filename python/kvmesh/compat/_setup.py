"""The life of a `MooncakeDistributedStore`: set-up, buffers, health and closing."""

from collections.abc import Callable, Mapping
from typing import Any

from kvmesh import _native
from kvmesh._client import Client
from kvmesh._settings import text
from kvmesh.compat._addresses import masters, masters_behind, split_host
from kvmesh.compat._codes import code, one_code
from kvmesh.compat._common import Reporter, choose_network, log, report, size
from kvmesh.compat._link import MasterLink
from kvmesh.errors import ClosedError, InvalidError, KvmeshError, TimedOutError, UnavailableError

_DEFAULT_SEGMENT = "16MiB"


class Connection(Reporter):
    """The calls that concern no key."""

    def __init__(self) -> None:
        self._opened: MasterLink | None = None
        self._is_set_up = False
        self._hostname = ""

    @property
    def _link(self) -> MasterLink:
        if (link := self._opened) is None:
            raise ClosedError("the store is not set up, or is closed; call setup()")
        return link

    @property
    def _client(self) -> Client:
        return self._link.client

    def _report(self, error: KvmeshError) -> None:
        report(error)
        if (link := self._opened) is not None:
            link.note(error)

    def _report_all(self, errors: Mapping[int, KvmeshError]) -> None:
        for error in {type(error): error for error in errors.values()}.values():
            self._report(error)

    def _with_failures(self, values: list[int], errors: Mapping[int, KvmeshError]) -> list[int]:
        """Write the code of each key that failed into `values`."""
        for at, error in errors.items():
            values[at] = code(error)
        self._report_all(errors)
        return values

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

        kvmesh needs no metadata server and no staging buffer. If no master answers, this fails,
        and the store goes on trying in the background.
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
        """Connect to a master, or to that of a local `mooncake_client`, and lend nothing."""
        config = {"local_hostname": "127.0.0.1", "global_segment_size": 0, "protocol": ""}
        return self._connect(config | {"master_server_addr": server_address}, masters_behind)

    @one_code
    def _connect(self, config: Mapping[str, Any], resolve: Callable[[str], str] = str) -> int:
        config = dict(config)

        def given(*names: str, default: str = "") -> str:
            values = (config.get(name) for name in names)
            return next((text(value) for value in values if value not in (None, "")), default)

        if self._is_set_up:
            raise InvalidError("the store is already set up; close it first")
        self.close()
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
        memory = size("global_segment_size", lent)
        devices = given("rdma_devices", "device_name")

        def connect(port: int) -> Client:
            return Client(
                masters(resolve(given("master_server_addr", "master_server_address"))),
                memory=memory,
                listen=f"{host}:{port}" if memory else None,
                namespace=None if tenant == "default" else tenant,
                transport=choose_network(given("protocol", default="tcp"), devices),
            )

        def connect_on_any_port() -> Client:
            try:
                return connect(port)
            except InvalidError:
                if port == 0:
                    raise
                # Ranks share one name, and SGLang passes the port of its own transfer engine.
                return connect(0)

        link, self._hostname = MasterLink(connect_on_any_port), hostname
        try:
            link.connect()
        except (UnavailableError, TimedOutError):
            # LMCache ignores the code. Reporting the error starts the attempts in the background.
            self._opened = link
            raise
        self._opened, self._is_set_up = link, True
        return 0

    def get_hostname(self) -> str:
        """Return this store's name, which `ReplicateConfig.preferred_segment` takes."""
        client = self._opened.connected if self._opened else None
        return (client.store_address if client else None) or self._hostname

    def health_check(self) -> int:
        """Return 0 if healthy, 1 if not set up or closed, and 2 if no master answers."""
        try:
            self._link.ping()
        except ClosedError:
            return 1
        except KvmeshError as error:
            self._report(error)
            return 2
        return 0

    @one_code
    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        """Make host or GPU memory faster to use. Buffers also work without this."""
        self._link.register(buffer_ptr, size)
        return 0

    @one_code
    def unregister_buffer(self, buffer_ptr: int) -> int:
        """Undo `register_buffer`."""
        self._link.unregister(buffer_ptr)
        return 0

    def close(self) -> int:
        """Disconnect. The memory that it lent leaves the pool, with the objects in it."""
        link, self._opened, self._is_set_up = self._opened, None, False
        if link is not None:
            link.close()
        return 0
