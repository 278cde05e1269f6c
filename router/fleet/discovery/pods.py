"""What a pod says about the server in it."""

import msgspec
from yarl import URL

from router.fleet.discovery.source import source_at
from router.settings import BackendSettings
from router.yamlfile import validate

ROLE = "warmroute/role"
PORT = "warmroute/port"
BUDGET = "warmroute/max-num-batched-tokens"
EC_EVENTS_PORT = "warmroute/ec-events-port"
KV_SOURCE_PORT = "warmroute/kv-source-port"
_SET_BY = {"role": ROLE, "max_num_batched_tokens": BUDGET}


class Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Condition(msgspec.Struct):
    type: str
    status: str


class _Status(msgspec.Struct):
    address: str = msgspec.field(default="", name="podIP")
    conditions: list[_Condition] = []


class Pod(msgspec.Struct):
    metadata: Metadata
    status: _Status = msgspec.field(default_factory=_Status)


def server_in(pod: Pod, default_port: int) -> BackendSettings | None:
    """None if the pod should get no traffic. Raises ValueError for a bad label or annotation."""
    is_ready = _Condition("Ready", "True") in pod.status.conditions
    if not is_ready or not pod.status.address or pod.metadata.deletion_timestamp:
        return None
    events_port, source_port = _port(pod, EC_EVENTS_PORT), _port(pod, KV_SOURCE_PORT)
    host = URL.build(scheme="http", host=pod.status.address).host_subcomponent
    given = {
        "url": f"http://{host}:{_port(pod, PORT) or default_port}",
        "role": pod.metadata.labels.get(ROLE),
        "max_num_batched_tokens": pod.metadata.annotations.get(BUDGET),
        "ec_events": events_port and f"tcp://{host}:{events_port}",
        "kv_source": source_port and source_at(pod.status.address, source_port),
    }
    return validate(BackendSettings, given, lambda key: _SET_BY.get(str(key[0]), "its address"))


def _port(pod: Pod, annotation: str) -> int | None:
    text = pod.metadata.annotations.get(annotation)
    if text is None:
        return None
    if not (text.isdecimal() and len(text) <= 5 and 0 < int(text) < 65536):
        raise ValueError(f"{annotation} should be a port number (got {text!r})")
    return int(text)
