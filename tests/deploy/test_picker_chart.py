"""The chart's picker mode on a real API server, and a router that follows its pool there."""

import asyncio
import json
import re

import pytest
from yarl import URL

from router.routing.door import FORWARDED, MODELS
from tests.deploy.chart import GPU, ROOT, HelmError, render, selects
from tests.deploy.cluster import ApiServerError
from tests.deploy.gateway_crds import FOLDER
from tests.deploy.test_envoy import launch
from tests.deploy.test_kubernetes import (  # noqa: F401
    check_accepted,
    cluster,
    deploy,
    has_backends,
    namespace,
    probe,
    warning,
)
from tests.deploy.test_network_policy import CLIENTS, STRANGER, reached
from tests.support.prompts import chat
from tests.support.router import RouterClient
from tests.support.waiting import eventually
from tests.vllm.harness.envoy import Envoy
from tests.vllm.harness.process import free_port

# ruff: noqa: F811
pytestmark = pytest.mark.timeout(240)

POOLS = "/apis/inference.networking.k8s.io/v1/namespaces/{}/inferencepools"
ON = {"enabled": True, "gateway": {"name": "gw", "namespace": "infra"}}
OWN_FLEET = {"vllm": {"model": "m"}, "engines": {"main": GPU}, "render": {"enabled": True}}
TENANTS = {"tenants": {"name": "keys", "key": "tenants"}}


def test_every_value_is_accepted(cluster, namespace):
    picker = ON | {"hostnames": ["llm.example.com"], "failOpen": True, "timeout": "1h30m"}
    check_accepted(cluster, render(namespace=namespace, picker=picker, **OWN_FLEET))


@pytest.mark.skipif(not FOLDER, reason="needs the real CRDs in GATEWAY_CRDS")
def test_the_real_crds_do_judge(cluster, namespace):
    release = render("gateway", namespace=namespace)
    pool, route = release.one("InferencePool"), release.one("HTTPRoute")
    del pool["spec"]["endpointPickerRef"]["port"]
    route["spec"]["rules"][0]["timeouts"]["request"] = "long"
    for thing, problem in ((pool, "port is required"), (route, "timeouts.request")):
        with pytest.raises(ApiServerError, match=problem):
            cluster.create(thing, dry_run=True)


def test_the_route_leads_to_the_pool_and_the_pool_to_the_routers():
    release = render(picker=ON, **OWN_FLEET)
    pool, service = release.one("InferencePool"), release.one("Service", "picker")
    (rule,) = release.one("HTTPRoute")["spec"]["rules"]
    assert rule["backendRefs"][0]["name"] == pool["metadata"]["name"]
    assert release.config["discovery"]["kubernetes"]["pool"] == pool["metadata"]["name"]
    (port,) = service["spec"]["ports"]
    assert pool["spec"]["endpointPickerRef"] == {
        "name": service["metadata"]["name"],
        "port": {"number": port["port"]},
        "failureMode": "FailClose",
    }
    named = {one["name"]: one["containerPort"] for one in release.container()["ports"]}
    assert named[port["targetPort"]] == release.config["picker_port"]
    for component, is_member in (("engine-main", True), ("render", False)):
        labels = release.pod(component)["metadata"]["labels"]
        assert selects(pool["spec"]["selector"], labels) == is_member
    (renderers,) = release.config["discovery"]["dns"]
    assert release.one("Service", "render")["metadata"]["name"] in renderers["url"]


def test_the_route_has_just_the_paths_that_are_served():
    (rule,) = render("gateway").one("HTTPRoute")["spec"]["rules"]
    served = {re.sub(r"/\{id\}.*", "", path) for path in (*FORWARDED, MODELS)}
    assert {match["path"]["value"] for match in rule["matches"]} == served


@pytest.mark.parametrize(
    "gateway",
    [
        ("infra", {"gateway.networking.k8s.io/gateway-name": "gw"}),
        (
            "envoy-gateway-system",
            {
                "gateway.envoyproxy.io/owning-gateway-name": "gw",
                "gateway.envoyproxy.io/owning-gateway-namespace": "infra",
            },
        ),
    ],
)
def test_only_the_gateway_gets_in(gateway):
    release, ports = render(picker=ON, **OWN_FLEET), {8000, 9002, 9090, 5557}
    assert reached(release, gateway, "router", ports) == {9002}
    assert reached(release, gateway, "engine-main", ports) == {8000}
    for source in (STRANGER, ("elsewhere", gateway[1])):
        assert reached(release, source, "router", ports) == set()
    with_clients = render(picker=ON, networkPolicy=CLIENTS)
    assert reached(with_clients, ("llm", {"app": "client"}), "router", ports) == {8000}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"picker": {"enabled": True}}, "needs picker.gateway.name"),
        ({"picker": ON | {"port": 9090}}, "must differ"),
        ({"picker": ON | {"failOpen": True}, "secrets": TENANTS}, "past the tenants' keys"),
        ({"picker": ON | {"existingPool": "p", "failOpen": True}}, "say that themselves"),
        ({"discovery": {"selector": "app in (a)"}}, "only by equal labels"),
        ({"discovery": {"selector": "app!=a"}}, "only by equal labels"),
        ({"discovery": {"namespace": "other"}}, "install into their namespace"),
        ({"application": {"containers": [{"name": "a"}]}}, "cannot reach a sidecar"),
        ({"engines": {"p": GPU | {"role": "prefill"}}}, "cannot work through a gateway"),
    ],
)
def test_what_cannot_work_is_refused(values, message):
    with pytest.raises(HelmError, match=message):
        render(**{"picker": ON} | values)


async def test_a_router_follows_its_pool_with_no_right_to_spare(
    cluster, namespace, deploy, start_backend, stack, tmp_path
):
    a, b, port = await start_backend(), await start_backend(), free_port()
    selector = {"selector": "app=vllm, tier == 1", "port": URL(a.url).port}
    release, router = await deploy("gateway", picker={"port": port}, discovery=selector)
    assert await probe(router, release.container(), "readinessProbe") == 200  # to answer 503
    envoy = await launch(stack, Envoy([a, b], port, tmp_path / "envoy.log"))
    await asyncio.to_thread(envoy.wait_for_picker)
    gateway = RouterClient(router.http, envoy.url, router.admin_url)
    assert (await gateway.post(chat())).status == 503

    template = {"metadata": {"labels": {"app": "vllm", "tier": "1"}}, "spec": release.pod()["spec"]}
    cluster.start_pod(namespace, template, b)  # whose own port does not count
    await has_backends(router, a)
    assert (await gateway.post(chat())).backend == a.url
    pool = f"{POOLS.format(namespace)}/warmroute"
    ports = [{"number": URL(one.url).port} for one in (a, b)]
    cluster.ask("PATCH", pool, {"spec": {"targetPorts": ports}})
    await has_backends(router, a, b)
    cluster.ask("PATCH", pool, {"spec": {"selector": {"matchLabels": {"tier": "2"}}}})
    await has_backends(router)
    cluster.ask("DELETE", pool)
    await eventually(lambda: warning(router))

    def may(verb, resource, name="", group="inference.networking.k8s.io"):
        wanted = {"verb": verb, "group": group, "resource": resource, "name": name}
        wanted["namespace"] = namespace
        spec = {
            "user": f"system:serviceaccount:{namespace}:warmroute",
            "resourceAttributes": wanted,
        }
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return cluster.ask("POST", path, {"spec": spec})["status"]["allowed"]

    assert may("watch", "inferencepools", "warmroute")
    assert not may("watch", "inferencepools", "other")
    assert not may("patch", "inferencepools", "warmroute")
    assert not may("list", "secrets", group="")


async def test_an_existing_pool_is_left_as_it_is(cluster, namespace, deploy, start_backend):
    backend = await start_backend()
    spec = {
        "selector": {"matchLabels": {"app": "vllm"}},
        "targetPorts": [{"number": URL(backend.url).port}],
        "endpointPickerRef": {"name": "epp", "port": {"number": 9002}},
    }
    kind = {"apiVersion": "inference.networking.k8s.io/v1", "kind": "InferencePool"}
    cluster.create(kind | {"metadata": {"name": "llama", "namespace": namespace}, "spec": spec})
    release, router = await deploy(picker=ON | {"existingPool": "llama", "port": free_port()})
    assert not release.every("InferencePool") + release.every("HTTPRoute")
    template = {"metadata": {"labels": {"app": "vllm"}}, "spec": release.pod()["spec"]}
    cluster.start_pod(namespace, template, backend)
    await has_backends(router, backend)

    patch = re.search(r"-p '(.*?)'", (ROOT / "docs" / "gateway.md").read_text(), re.DOTALL)[1]
    patched = cluster.ask("PATCH", f"{POOLS.format(namespace)}/llama", json.loads(patch))
    service = release.one("Service", "picker")["metadata"]["name"]
    assert patched["spec"]["endpointPickerRef"]["name"] == service
