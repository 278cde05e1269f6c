"""An engine's CPU tier in the chart, and its preStop hook against real routers."""

import asyncio
import os
import re
import socket
import sys

import msgspec
import pytest

from router.fleet.discovery.pods import Pod, server_in
from tests.deploy.chart import GPU, HelmError, render
from tests.deploy.test_chart import flags_of
from tests.deploy.test_network_policy import STRANGER, pod, reached
from tests.support.prompts import chat, words
from tests.support.replies import hang
from tests.support.waiting import abandon, eventually, in_background

GIB = 1 << 30
ON = {"model": "m", "cpuTier": {"enabled": True}}
LARGE = {"resources": {"limits": {"memory": "100Gi"}}}


def transfer_config(release, pool="main"):
    return flags_of(release.container(f"engine-{pool}")["args"]).get("--kv-transfer-config")


def test_the_router_names_a_source_as_its_engine_does():
    release = render("cpu-tier")
    tier = transfer_config(release, "h100")["kv_connector_extra_config"]
    variables = release.variables("engine-h100", pod_ip="10.1.2.3")
    template, ready = release.pod("engine-h100"), [{"type": "Ready", "status": "True"}]
    template["status"] = {"podIP": "10.1.2.3", "conditions": ready}
    own_name = f"{variables['VLLM_P2P_SIDE_CHANNEL_HOST']}:{tier['secondary_tiers'][0]['port']}"
    assert server_in(msgspec.convert(template, Pod), 1).kv_source == own_name == "10.1.2.3:5710"
    assert (tier["cpu_bytes_to_use"], variables["PYTHONHASHSEED"]) == (200 * GIB, "0")


def test_the_tier_is_what_the_pods_memory_leaves_for_each_rank():
    def pool(*args, gpus=1, **memory):
        resources = {kind: {"memory": size} for kind, size in memory.items()}
        resources.setdefault("limits", {})["nvidia.com/gpu"] = gpus
        return {"resources": resources, "args": list(args)}

    pools = {
        "limit": (pool(limits="0.5Ti"), 496 * GIB),
        "request": (pool(requests="100G", limits="200G"), 10**11 - 16 * GIB),
        "number": (pool(limits=64 * 10**9), 64 * 10**9 - 16 * GIB),
        "tensor": (pool("-tp", 4, gpus=4, limits="164Gi"), 100 * GIB),
        "ranks": (pool("--data_parallel_size", 4, gpus=4, limits="164Gi"), 25 * GIB),
        "local": (pool("-dpl=2", "-dp=8", gpus=2, limits="132Gi"), 50 * GIB),
    }
    release = render(vllm=ON, engines={name: values for name, (values, _) in pools.items()})
    for name, (_, size) in pools.items():
        tier = transfer_config(release, name)["kv_connector_extra_config"]
        assert tier["cpu_bytes_to_use"] == size, name


def test_other_roles_and_sglang_stay_as_they_are():
    pools = {role: GPU | {"role": role} for role in ("prefill", "decode")}
    values = {"engines": pools | {"main": LARGE, "other": GPU | {"engine": "sglang"}}}
    values |= {"sglang": {"model": "s"}, "render": {"enabled": True}}
    before, after = render(vllm={"model": "m"}, **values), render(vllm=ON, **values)
    for component in ("engine-prefill", "engine-decode", "engine-other", "render", "router"):
        assert before.pod(component) == after.pod(component)
    assert transfer_config(before) is None
    assert transfer_config(after)["kv_connector"] == "OffloadingConnector"

    ports, engine = {5710, 41234}, pod(after, "engine-main")
    assert reached(after, engine, "engine-main", ports) == ports
    assert not reached(after, STRANGER, "engine-main", ports)
    assert not reached(after, pod(after, "render"), "engine-main", ports)
    assert not reached(
        render(vllm={"model": "m"}, engines={"main": GPU}), engine, "engine-main", ports
    )
    assert reached(before, engine, "router", {9090}) == {9090}
    assert not reached(before, pod(before, "render"), "router", {9090})


def test_scaling_replaces_no_engine_and_a_variable_is_given_once():
    seeded = LARGE | {"env": [{"name": "PYTHONHASHSEED", "value": "7"}]}
    few, many = (render(vllm=ON, engines={"main": seeded | {"replicas": n}}) for n in (2, 200))
    assert few.pod("engine-main") == many.pod("engine-main")
    variables = few.container("engine-main")["env"]
    assert [one["value"] for one in variables if one["name"] == "PYTHONHASHSEED"] == ["7"]


@pytest.mark.parametrize(
    ("engines", "cure"),
    [
        ({}, "there are none"),
        ({"a": GPU}, "set its resources.requests.memory"),
        ({"a": {"resources": {"limits": {"memory": "16Gi"}}}}, "more memory than 16Gi"),
        ({"a": LARGE | {"args": ["--kv_transfer_config={}"]}}, "remove --kv-transfer-config"),
    ],
)
def test_a_tier_that_cannot_work_is_refused(engines, cure):
    with pytest.raises(HelmError, match=re.escape(cure)):
        render(vllm=ON, engines=engines)


def hook_of(release, component="engine-main"):
    return release.container(component)["lifecycle"]["preStop"]["exec"]["command"]


@pytest.mark.parametrize(("drain_s", "handover_s"), [(600, None), (0, None), (60, 300.5)])
def test_the_hook_fits_the_grace_period(drain_s, handover_s):
    release = render(
        router={"config": {"limits": {"handover_s": handover_s} if handover_s else {}}},
        vllm={"model": "m", "drainSeconds": drain_s},
        engines={"main": GPU},
    )
    flags = flags_of(hook_of(release)[3:])
    grace_s = release.pod("engine-main")["spec"]["terminationGracePeriodSeconds"]
    assert max(drain_s, handover_s or 120) < int(flags["--wait"]) <= grace_s - 20
    service = release.one("Service", "admin")
    assert flags["--routers"] == f"{service['metadata']['name']}.llm.svc"
    assert int(flags["--admin-port"]) == service["spec"]["ports"][0]["port"]
    assert service["spec"]["clusterIP"] == "None"


@pytest.fixture(scope="module")
def release():
    return render(vllm={"model": "m"}, engines={"main": GPU})


@pytest.fixture
def start_hook(release, stack, tmp_path):
    """The chart's command. In its process, the routers' name leads to these ports on loopback."""

    async def start(admin_ports, engine_port, *flags):
        ports = {f"127.0.0.{number}": port for number, port in enumerate(admin_ports, 2)}
        (tmp_path / "sitecustomize.py").write_text(
            f"import socket\nports = {ports}\n"
            "def resolve(host, *_):\n"
            "    if host in ports:\n"
            "        return [(2, 1, 6, '', ('127.0.0.1', ports[host]))]\n"
            "    if not ports or not host.endswith('-admin.llm.svc'):\n"
            "        raise socket.gaierror\n"
            "    return [(2, 1, 6, '', (one, 0)) for one in ports]\n"
            "socket.getaddrinfo = resolve\n"
        )
        _, *arguments = hook_of(release)
        variables = release.variables("engine-main") | {"PYTHONPATH": str(tmp_path)}
        hook = await asyncio.create_subprocess_exec(
            *(sys.executable, *arguments, f"--port={engine_port}", *flags),
            env=os.environ | variables,
        )
        stack.push_async_callback(hook.wait)
        stack.callback(lambda: hook.returncode is None and hook.kill())
        return hook

    return start


def port_of(url):
    return int(url.rpartition(":")[2])


async def test_the_hook_waits_for_every_router(start_backend, start_router, start_hook):
    leaving, staying = await start_backend(), await start_backend()
    idle, busy = await start_router(leaving, staying), await start_router(leaving)
    stranger = await start_router(staying)  # answers 404
    leaving.always["generate"] = hang
    open_requests = in_background([busy.post(chat(words(5)))])
    await eventually(leaving.open, 1)

    admin_ports = [port_of(router.admin_url) for router in (idle, busy, stranger)]
    hook = await start_hook(admin_ports, port_of(leaving.url), "--notice=600")
    for router in (idle, busy):
        await eventually(lambda router=router: router.state(leaving, "draining"))
    assert hook.returncode is None
    await abandon(open_requests)
    assert await hook.wait() == 0


@pytest.mark.parametrize("router", ["unnamed", "refusing", "frozen"])
async def test_the_hook_ends_when_no_router_answers(start_hook, router):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if router == "frozen":
            listener.listen()
        ports = [] if router == "unnamed" else [listener.getsockname()[1]]
        hook = await start_hook(ports, 8000, "--notice=0", "--patience=0.1")
        assert await hook.wait() == 0
