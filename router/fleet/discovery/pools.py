"""What an InferencePool says about its servers."""

import msgspec
from yarl import URL

from router.fleet.discovery.pods import Metadata, Pod, server_in
from router.settings import BackendSettings

GROUP, VERSION, PLURAL = "inference.networking.k8s.io", "v1", "inferencepools"
ACTIVE_PORTS = f"{GROUP}/active-ports"


class _Selector(msgspec.Struct, rename="camel"):
    match_labels: dict[str, str]


class _Port(msgspec.Struct):
    number: int


class _PickerRef(msgspec.Struct, rename="camel"):
    failure_mode: str = "FailClose"


class PoolSpec(msgspec.Struct, rename="camel"):
    selector: _Selector
    target_ports: list[_Port]
    endpoint_picker_ref: _PickerRef = msgspec.field(default_factory=_PickerRef)

    @property
    def label_selector(self) -> str:
        return ",".join(map("=".join, self.selector.match_labels.items()))

    @property
    def fails_open(self) -> bool:
        return self.endpoint_picker_ref.failure_mode == "FailOpen"

    def servers_in(self, pod: Pod) -> list[BackendSettings]:
        """One for each port, since a gateway knows no other. Raises ValueError."""
        ports = [port.number for port in self.target_ports]
        if (active := pod.metadata.annotations.get(ACTIVE_PORTS)) is not None:
            ports = [port for port in ports if str(port) in map(str.strip, active.split(","))]
        if not ports or not (server := server_in(pod, ports[0])):
            return []
        # The ports that a pod's annotations name can belong to only one of its servers.
        plain = server.model_dump(include={"role", "max_num_batched_tokens"})
        first, *others = (str(URL(server.url).with_port(port)) for port in ports)
        return [
            server.model_copy(update={"url": first}),
            *(BackendSettings(url=url, **plain) for url in others),
        ]


class Pool(msgspec.Struct):
    spec: PoolSpec


class PoolList(msgspec.Struct):
    metadata: Metadata
    items: list[Pool] | None = None
