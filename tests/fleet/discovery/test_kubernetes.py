"""Against a mock of the API, for what a real server cannot be made to do. See also tests/deploy."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from yarl import URL

from router.fleet.discovery import DiscoveryError, discover_once
from router.settings import Settings
from tests.support.waiting import eventually

BY_LABEL = {"kubernetes": {"selector": "app=vllm"}}


def pod(name, backend=None, ready=True, address="127.0.0.1", **metadata):
    if backend:
        metadata["annotations"] = {"warmroute/port": str(URL(backend.url).port)}
    conditions = [{"type": "Ready", "status": str(ready), "lastProbeTime": None}]
    return {
        "metadata": {"name": name, **metadata},
        "status": {"podIP": address, "conditions": conditions},
    }


class Api:
    def __init__(self):
        self.pods, self.pools, self.asked, self.refusal = [], [], [], None
        self.changes = asyncio.Queue()

    def send(self, kind, subject):
        self.changes.put_nowait(json.dumps({"type": kind, "object": subject}).encode() + b"\n")

    async def handle(self, request):
        self.asked.append(request)
        if self.refusal:
            return web.json_response({"message": "no"}, status=self.refusal)
        is_pods = request.path.endswith("/pods")
        if "watch" not in request.query:
            items = self.pods if is_pods else self.pools
            return web.json_response({"metadata": {"resourceVersion": "7"}, "items": items})
        reply, changes = web.StreamResponse(), self.changes if is_pods else asyncio.Queue()
        await reply.prepare(request)
        while isinstance(line := await changes.get(), bytes):
            await reply.write(line)
        if line == "cut":
            request.transport.abort()
        return reply


@pytest.fixture
async def api(stack, tmp_path, monkeypatch):
    api = Api()
    server = await stack.enter_async_context(RawTestServer(api.handle))
    context = {"cluster": "c", "user": "u", "namespace": "models"}
    kubeconfig = {
        "current-context": "ours",
        "contexts": [{"name": "ours", "context": context}],
        "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    return api


async def test_ready_pods_say_what_they_are(api):
    notes = {"warmroute/max-num-batched-tokens": "4096", "warmroute/ec-events-port": "6558"}
    notes |= (tier := {"warmroute/kv-source-port": "5710"})
    api.pods = [
        pod("plain", address="10.0.0.5", annotations=tier),
        pod("encoder", address="fd00::6", labels={"warmroute/role": "encode"}, annotations=notes),
        pod("starting", ready=False),
        pod("leaving", deletionTimestamp="2026-01-01T00:00:00Z"),
        {"metadata": {"name": "pending"}, "status": {}},
    ]
    found = await discover_once(Settings(discovery=BY_LABEL))
    assert [tuple(one.model_dump().values()) for one in found] == [
        ("http://10.0.0.5:8000", "combined", None, None, "10.0.0.5:5710"),
        ("http://[fd00::6]:8000", "encode", 4096, "tcp://[fd00::6]:6558", None),
    ]
    listing, watch = api.asked
    assert listing.path == watch.path == "/api/v1/namespaces/models/pods"
    assert listing.headers["Authorization"] == "Bearer t"
    assert (watch.query["labelSelector"], watch.query["resourceVersion"]) == ("app=vllm", "7")


async def test_pods_join_and_leave(api, start_backend, start_router, serving):
    a, b = await start_backend(), await start_backend()
    api.pods = [pod("a", a)]
    router = await start_router(discovery=BY_LABEL)
    api.send("ADDED", pod("b", b))
    await serving(router, a, b)
    api.send("MODIFIED", pod("a", a, ready=False))
    await serving(router, b)
    api.send("DELETED", pod("b", b))
    await serving(router)


@pytest.mark.parametrize(
    "ending", ["end", "cut", b'{"type": "ERROR", "object": {"code": 410}}\n', b"<html>\n"]
)
async def test_a_deletion_that_a_lost_watch_missed_is_found(
    api, start_backend, start_router, serving, ending
):
    a, b = await start_backend(), await start_backend()
    api.pods = [pod("a", a)]
    router = await start_router(discovery=BY_LABEL)
    await serving(router, a)
    api.pods = [pod("b", b)]
    api.changes.put_nowait(ending)
    await serving(router, b)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"labels": {"warmroute/role": "both"}}, "warmroute/role should be 'combined', "),
        ({"annotations": {"warmroute/port": "http"}}, "warmroute/port should be a port number"),
        ({"annotations": {"warmroute/max-num-batched-tokens": "8k"}}, "tokens should be a valid"),
    ],
)
async def test_a_bad_pod_is_named_once_and_costs_no_other(
    api, start_backend, start_router, serving, caplog, metadata, message
):
    a = await start_backend()
    api.pods = [pod("odd", **metadata), pod("a", a)]
    router = await start_router(discovery=BY_LABEL)
    api.changes.put_nowait("end")
    await eventually(lambda: router.metric("discovery_errors_total", source="kubernetes"), 2)
    await serving(router, a)
    assert caplog.text.count("Pod odd gets no traffic") == caplog.text.count(message) == 1


async def test_it_waits_for_its_permission(api, start_backend, start_router, serving):
    a = await start_backend()
    api.pods, api.refusal = [pod("a", a)], 403
    router = await start_router(discovery=BY_LABEL)
    (warning,) = (await router.admin("/state")).json["warnings"]
    assert "needs list and watch on pods in namespace models" in warning
    api.refusal = None
    await serving(router, a)


async def test_a_bad_selector_stops_the_start(api, start_router):
    api.refusal = 400
    with pytest.raises(DiscoveryError, match=r"refuses discovery\.kubernetes\.selector"):
        await start_router(discovery=BY_LABEL)


@pytest.mark.parametrize("text", [None, "[]", "contexts: {"])
async def test_missing_credentials_stop_the_start(start_router, tmp_path, monkeypatch, text):
    if text:
        (tmp_path / "kubeconfig").write_text(text)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    with pytest.raises(DiscoveryError, match="has no usable credentials"):
        await start_router(discovery=BY_LABEL)


BY_POOL = {"kubernetes": {"pool": "llama"}}


def pool(*ports, **ref):
    spec = {
        "selector": {"matchLabels": {"app": "vllm", "tier": "1"}},
        "targetPorts": [{"number": port} for port in ports],
        "endpointPickerRef": {"name": "picker", **ref},
    }
    return {"metadata": {"name": "llama"}, "spec": spec}


async def test_a_pool_gives_the_selector_and_a_server_for_each_active_port(api):
    api.pools = [pool(8001, 8002)]
    own = {"warmroute/port": "1", "warmroute/kv-source-port": "5710"}
    some = {"inference.networking.k8s.io/active-ports": "8002, 9000"}
    api.pods = [pod("a", address="10.0.0.5", annotations=own), pod("b", annotations=some)]
    found = await discover_once(Settings(discovery=BY_POOL))
    assert [(one.url, one.kv_source) for one in found] == [
        ("http://10.0.0.5:8001", "10.0.0.5:5710"),
        ("http://10.0.0.5:8002", None),
        ("http://127.0.0.1:8002", None),
    ]
    assert api.asked[-1].query["labelSelector"] == "app=vllm,tier=1"


async def test_it_waits_for_its_pool(api, start_backend, start_router, serving):
    a = await start_backend()
    api.pods = [pod("a")]
    router = await start_router(discovery=BY_POOL, picker_port=0)
    (warning,) = (await router.admin("/state")).json["warnings"]
    assert "namespace models has no InferencePool named llama" in warning
    assert (await router.get("/ready")).status == 503
    api.pools = [pool(URL(a.url).port)]
    await serving(router, a)


async def test_tenants_refuse_a_pool_that_fails_open(api, start_router):
    api.pools = [pool(8000, failureMode="FailOpen")]
    await start_router(discovery=BY_POOL, picker_port=0)
    with pytest.raises(DiscoveryError, match="set its failureMode to FailClose"):
        await start_router(discovery=BY_POOL, picker_port=0, tenants={"a": {"api_key": "k"}})


async def test_a_cluster_without_the_crd_stops_the_start(api, start_router):
    api.refusal = 404
    with pytest.raises(DiscoveryError, match="lacks the CRD"):
        await start_router(discovery=BY_POOL)


def test_a_pool_takes_no_selector_beside_it():
    with pytest.raises(ValueError, match="gives the selector and the ports"):
        Settings(discovery={"kubernetes": {"pool": "llama", "selector": "a=b"}})
