"""The chart on a real API server, and a router that finds its pods under the chart's own RBAC."""

import asyncio
import itertools
import signal
import ssl

import pytest
import trustme

from tests.deploy.chart import EXAMPLES, GPU, render
from tests.deploy.cluster import ApiServerError, Cluster
from tests.deploy.gateway_crds import define_gateway_kinds
from tests.deploy.router_pod import free_ports, start_router_pod
from tests.support.prompts import chat
from tests.support.replies import answer, stream
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(240)

FLEET = {"vllm": {"model": "m"}, "engines": {"main": GPU}}
TOKEN = b"data: {}\n\n"
EVERY_OPTION = {
    "imagePullSecrets": [{"name": "registry"}],
    "service": {"type": "LoadBalancer", "annotations": {"a": "1"}},
    "serviceAccount": {"annotations": {"a": "true"}},
    "secrets": {
        "tls": {"name": "tls"},
        "backendApiKey": {"name": "1", "key": "true"},
        "tenants": {"name": "1", "key": "2"},
    },
    "networkPolicy": {"clients": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
    "vllm": {"model": "m", "cacheClaim": "1", "args": ["--max-model-len", 1_048_576]},
    "render": {"enabled": True, "maxUnavailable": "50%"},
    "router": {
        "image": {"tag": f"sha256:{'0' * 64}"},
        "autoscaling": {"enabled": True},
        "env": [{"name": "A", "value": "1"}],
        "volumes": [{"name": "ca", "secret": {"secretName": "ca"}}],
        "volumeMounts": [{"name": "ca", "mountPath": "/ca"}],
        "podLabels": {"a": "1"},
        "podAnnotations": {"a": "1"},
        "nodeSelector": {"a": "1"},
    },
    "engines": {"fifteen-letters": GPU | {"replicas": 0, "maxUnavailable": 0}, "removed": None},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")).running() as cluster:
        for kind in ("ServiceMonitor", "PodMonitor", "PrometheusRule"):
            cluster.define("monitoring.coreos.com", kind)
        define_gateway_kinds(cluster)
        yield cluster


@pytest.fixture
def namespace(cluster):
    return cluster.new_namespace()


@pytest.fixture
def deploy(cluster, namespace, stack, tmp_path):
    """Installs the chart, and runs its router with its service account's token."""

    async def start(*examples, router=None, secret_data=None, **values):
        values["router"] = free_ports() | (router or {})
        release = await asyncio.to_thread(cluster.install, namespace, *examples, **values)
        kubeconfig = cluster.kubeconfig_of(namespace, release.pod()["spec"]["serviceAccountName"])
        return release, await start_router_pod(stack, tmp_path, release, kubeconfig, secret_data)

    return start


async def has_backends(router, *backends):
    async def healthy():
        rows = (await router.admin("/state")).json["backends"]
        return {row["url"] for row in rows if row["healthy"]}

    await eventually(healthy, {backend.url for backend in backends})


async def warning(router):
    return " ".join((await router.admin("/state")).json["warnings"])


async def probe(router, container, name, **options):
    """The status that a kubelet would get."""
    get = container[name]["httpGet"]
    named = {port["name"]: port["containerPort"] for port in container["ports"]}
    url = f"{get.get('scheme', 'http').lower()}://127.0.0.1:{named.get(get['port'], get['port'])}"
    async with router.http.get(url + get["path"], **options) as reply:
        return reply.status


def check_accepted(cluster, release):
    for thing in release.objects:
        cluster.create(thing, dry_run=True)
    for deployment in release.every("Deployment"):
        template = deployment["spec"]["template"]
        metadata = deployment["metadata"] | template["metadata"]
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        cluster.create(pod, dry_run=True)


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_is_accepted_and_its_pods_are_restricted(cluster, namespace, example):
    watched = {"namespace": cluster.new_namespace()} if example == "existing-engines" else {}
    check_accepted(cluster, render(example, "monitoring", namespace=namespace, discovery=watched))


@pytest.mark.parametrize("name", ["warmroute", "1.0", "true", "long-" * 10 + "est"])
def test_every_option_is_accepted_under_any_release_name(cluster, namespace, name):
    release = render("monitoring", release=name, namespace=namespace, **EVERY_OPTION)
    check_accepted(cluster, release)
    assert release.container("engine-fifteen-letters")["args"][-1] == "1048576"


@pytest.mark.parametrize(
    ("values", "refusal"),
    [
        ({"affinity": {"nodeAfinity": {}}}, "unknown field"),
        ({"podSecurityContext": None}, "NonRoot"),
    ],
)
def test_the_api_server_does_check_fields_and_security(cluster, namespace, values, refusal):
    with pytest.raises(ApiServerError, match=refusal):
        check_accepted(cluster, render(namespace=namespace, router=values))


def test_a_release_can_be_upgraded_to_another_topology(cluster, namespace):
    cluster.install(namespace, "qwen3-vl-8b-h100", "monitoring")
    cluster.install(namespace, "e-p-d")
    listed = cluster.ask("GET", f"/apis/apps/v1/namespaces/{namespace}/deployments")["items"]
    assert [one["metadata"]["name"].removeprefix("warmroute") for one in listed] == [
        *("", "-engine-decode", "-engine-encode", "-engine-prefill")
    ]


def test_the_routers_account_may_only_list_and_watch_pods(cluster, namespace):
    account = cluster.install(namespace).pod()["spec"]["serviceAccountName"]

    def may(verb, resource, where=namespace):
        access = {"verb": verb, "resource": resource, "namespace": where}
        spec = {
            "user": f"system:serviceaccount:{namespace}:{account}",
            "resourceAttributes": access,
        }
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return cluster.ask("POST", path, {"spec": spec})["status"]["allowed"]

    assert [may("list", "pods"), may("watch", "pods")] == [True, True]
    assert not any([may("create", "pods"), may("list", "secrets"), may("list", "pods", "default")])


async def test_a_router_is_ready_only_while_a_pod_is(cluster, namespace, deploy, start_backend):
    release, router = await deploy(**FLEET)
    container, backend = release.container(), await start_backend()
    pod = cluster.start_pod(namespace, release.pod("engine-main"), backend, ready=False)
    probes = ("startupProbe", "livenessProbe", "readinessProbe")
    assert [await probe(router, container, name) for name in probes] == [200, 200, 503]

    pod.set_ready(True)
    await eventually(lambda: probe(router, container, "readinessProbe"), 200)
    assert (await router.post(chat())).backend == backend.url
    assert await router.metric("discovered_servers", source="kubernetes") == 1

    pod.set_ready(False)
    await eventually(lambda: probe(router, container, "readinessProbe"), 503)


async def test_replacing_every_engine_fails_no_request(cluster, namespace, deploy, start_backend):
    release, router = await deploy(**FLEET)
    template = release.pod("engine-main")
    backends = [await start_backend() for _ in range(4)]
    pods = [cluster.start_pod(namespace, template, backends[0])]
    await has_backends(router, backends[0])
    replies = []

    async def keep_asking(stop):
        while not stop.is_set():
            replies.append(await router.post(chat(f"{len(replies)} is the question")))

    for old, new in itertools.pairwise(backends):
        finish, stop = asyncio.Event(), asyncio.Event()
        old.script("generate", stream(TOKEN, finish, TOKEN))
        async with router.open(chat(stream=True)) as streamed, asyncio.TaskGroup() as clients:
            for _ in range(4):
                clients.create_task(keep_asking(stop))
            pods.append(await asyncio.to_thread(cluster.start_pod, namespace, template, new))
            await eventually(new.count)
            pods[-2].delete()
            await has_backends(router, new)
            # By the router's count, which includes the requests that are still on their way.
            await eventually(lambda old=old: router.state(old, "in_flight"), 1)
            sent_to_old, so_far = old.count(), new.count()
            await eventually(lambda new=new, so_far=so_far: new.count() > so_far + 20)
            assert old.count() == sent_to_old
            finish.set()
            assert await streamed.read() == TOKEN * 2
            await old.stop()
            pods[-2].remove()
            stop.set()
    assert {reply.status for reply in replies} == {200}
    assert {reply.backend for reply in replies} == {backend.url for backend in backends}
    assert await router.metric("discovery_errors_total", source="kubernetes") == 0


async def test_roles_come_from_the_pods_labels(cluster, namespace, deploy, start_backend):
    release, router = await deploy("e-p-d", render={"enabled": True})
    components = ("engine-encode", "engine-prefill", "engine-decode", "render")
    servers = [await start_backend() for _ in components]
    pods = [
        cluster.start_pod(namespace, release.pod(component), server)
        for component, server in zip(components, servers, strict=True)
    ]
    encoder, prefiller, decoder, renderer = servers
    foreign = render("e-p-d", release="other").pod("engine-decode")
    cluster.start_pod(namespace, foreign, await start_backend())

    async def renderers():
        rows = (await router.admin("/state")).json["renderers"]
        return [row["url"] for row in rows if row["healthy"]]

    async def is_served_whole_by_the_prefiller():
        reply = await router.post(chat(f"{prefiller.count()} is the question"))
        return reply.backend == prefiller.url and "kv_transfer_params" not in last(prefiller)

    def last(backend):
        return backend.seen()[-1].json

    await has_backends(router, encoder, prefiller, decoder)
    await eventually(renderers, [renderer.url])
    await router.explain(chat())
    assert renderer.count("render") == 1
    ticket = {"do_remote_prefill": True, "remote_engine_id": "p"}
    prefiller.script("generate", answer(200, {"kv_transfer_params": ticket}))
    assert (await router.post(chat("a text"))).backend == decoder.url
    assert last(prefiller)["kv_transfer_params"]["do_remote_decode"]
    assert last(decoder)["kv_transfer_params"] == ticket

    pods[1].label({"warmroute/role": "combined"})
    pods[3].label({"warmroute/fleet": None})
    await eventually(is_served_whole_by_the_prefiller)
    await eventually(renderers, [])
    assert encoder.count() == 0


async def test_a_lost_watch_keeps_the_fleet_and_misses_no_change(
    cluster, namespace, deploy, start_backend
):
    release, router = await deploy(**FLEET)
    template = release.pod("engine-main")
    old, new = await start_backend(), await start_backend()
    pod = cluster.start_pod(namespace, template, old)
    await has_backends(router, old)

    cluster.kill_api_server()
    try:
        await eventually(lambda: router.metric("discovery_errors_total", source="kubernetes"))
        assert cluster.url in await warning(router)
        assert (await router.post(chat())).backend == old.url
        # Stopped, it cannot see these changes as events. Only a new list shows them.
        router.inside.send(signal.SIGSTOP)
    finally:
        await asyncio.to_thread(cluster.start_api_server)
    pod.remove()
    cluster.start_pod(namespace, template, new)
    router.inside.send(signal.SIGCONT)

    await has_backends(router, new)
    assert await warning(router) == ""


async def test_a_forbidden_namespace_is_named_and_the_chart_can_grant_it(
    cluster, namespace, deploy, start_backend
):
    elsewhere, backend = cluster.new_namespace(), await start_backend()
    moved = [{"name": "WARMROUTE_DISCOVERY_KUBERNETES_NAMESPACE", "value": elsewhere}]
    release, router = await deploy(router={"env": moved}, **FLEET)
    cluster.start_pod(elsewhere, release.pod("engine-main"), backend)
    cure = f"needs list and watch on pods in namespace {elsewhere}"
    assert cure in await eventually(lambda: warning(router))
    assert cure in router.inside.log_tail()
    assert (await router.get("/ready")).status == 503

    await asyncio.to_thread(cluster.install, namespace, discovery={"namespace": elsewhere})

    await has_backends(router, backend)


async def test_a_sidecar_starts_and_serves_on_loopback(cluster, namespace, deploy, start_backend):
    release, router = await deploy("sidecar")
    for name in ("startupProbe", "livenessProbe"):
        assert await probe(router, release.container(), name) == 200
    backend = await start_backend()
    theirs = render(**FLEET).pod("engine-main") | {"metadata": {"labels": {"app": "vllm"}}}
    cluster.start_pod(namespace, theirs, backend)
    await has_backends(router, backend)
    assert (await router.post(chat())).backend == backend.url


async def test_keys_and_certificate_come_from_secrets(cluster, namespace, deploy, start_backend):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    certificate = authority.issue_cert("127.0.0.1")
    data = {
        ("keys", "backend"): "inner",
        ("keys", "tenants"): "search: {api_key: outer}\n",
        ("tls", "tls.crt"): certificate.cert_chain_pems[0].bytes().decode(),
        ("tls", "tls.key"): certificate.private_key_pem.bytes().decode(),
    }
    references = {
        "backendApiKey": {"name": "keys", "key": "backend"},
        "tenants": {"name": "keys", "key": "tenants"},
        "tls": {"name": "tls"},
    }
    release, router = await deploy(secrets=references, secret_data=data, **FLEET)
    backend = await start_backend(api_key=release.variables("engine-main", data)["VLLM_API_KEY"])
    cluster.start_pod(namespace, release.pod("engine-main"), backend)
    await eventually(lambda: probe(router, release.container(), "readinessProbe", ssl=trust), 200)

    url = f"{router.url.replace('http', 'https')}/v1/chat/completions"
    for key, status in (("inner", 401), ("outer", 200)):
        headers = {"Authorization": f"Bearer {key}"}
        async with router.http.post(url, json=chat(), headers=headers, ssl=trust) as reply:
            assert reply.status == status


async def test_doctor_finds_the_fleet_from_within_the_pod(cluster, namespace, deploy, start_engine):
    release, router = await deploy(**FLEET)
    engine = await start_engine()
    cluster.start_pod(namespace, release.pod("engine-main"), engine)
    done = await asyncio.to_thread(router.inside.run, "doctor", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert engine.url in done.stdout
