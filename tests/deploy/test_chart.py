"""What the chart renders, and what it refuses."""

import json
import re
import subprocess

import msgspec
import pytest
import yaml

from router.cli.config import load_settings
from router.fleet.discovery.pods import Pod, server_in
from tests.deploy.chart import CHART, EXAMPLES, GPU, ROOT, HelmError, helm, render, selects
from tests.deploy.tools import program

H100 = "qwen3-vl-8b-h100"
ON_SGLANG, SGLANG_MODEL = GPU | {"engine": "sglang"}, {"sglang": {"model": "other"}}
SECRETS = {
    ("warmroute-keys", "backend"): "inner",
    ("warmroute-keys", "tenants"): "search: {api_key: outer}",
}


def settings_of(release, folder):
    file = folder / "config.yaml"
    file.write_text(release.one("ConfigMap")["data"]["config.yaml"])
    return load_settings({}, release.variables(secrets=SECRETS, pod_ip="10.1.2.3"), file)


def flags_of(arguments):
    """By name, with JSON values parsed. A switch's value is True."""
    words = [part for one in arguments for part in re.split(r"(?<=[a-z])=", one, maxsplit=1)]
    return {
        name: True if value.startswith("--") else json.loads(value) if "{" in value else value
        for name, value in zip(words, [*words[1:], "--"], strict=True)
        if name.startswith("--")
    }


@pytest.mark.parametrize("examples", [(), *((name,) for name in EXAMPLES)], ids=str)
def test_each_example_passes_lint_and_gives_valid_settings(examples, tmp_path):
    report = helm("lint", "--strict", "--kube-version=1.30.0", CHART, examples=examples)
    assert "0 chart(s) failed" in report
    settings = settings_of(render(*examples), tmp_path)
    assert settings.discovery.is_on
    assert not settings.lends_backend_key


def test_the_admin_port_answers_to_its_services_name_and_the_operators(tmp_path):
    release = render(router={"config": {"admin_names": ["https://status.example.com/"]}})
    service = release.one("Service", "admin")["metadata"]["name"]
    assert settings_of(release, tmp_path).admin_names == ["status.example.com", f"{service}.llm"]


def test_settings_keep_their_types_and_merge_with_the_charts_own(tmp_path):
    size = {"size": {"longest_edge": 16_777_216}}
    config = {"limits": {"body_bytes": 500_000_000}, "models": {"m": {"mm_processor_kwargs": size}}}
    settings = settings_of(render(router={"config": config, "drainSeconds": 90}), tmp_path)
    assert (settings.limits.body_bytes, settings.limits.drain_s) == (500_000_000, 90)
    assert json.dumps(settings.models["m"].mm_processor_kwargs) == json.dumps(size)


@pytest.mark.parametrize(
    ("cpu", "given", "workers"),
    [("500m", 0, 1), ("2500m", 0, 2), (4, 0, 4), (1.5, 0, 1), (4, 3, 3)],
)
def test_workers_follow_the_cpu_request(tmp_path, cpu, given, workers):
    release = render(router={"resources": {"requests": {"cpu": cpu}}, "workers": given})
    assert settings_of(release, tmp_path).workers == workers


def test_new_settings_replace_routers_but_not_engines():
    before, after = render(H100), render(H100, router={"config": {"log_level": "debug"}})
    assert before.pod() != after.pod()
    assert before.pod("engine-h100") == after.pod("engine-h100")


def test_engines_pull_pixels_from_the_very_replica_unless_it_is_a_sidecar(tmp_path):
    assert settings_of(render("e-p-d"), tmp_path).media_url == "http://10.1.2.3:8000"
    sidecar = render("sidecar", router={"config": {"frontend_decoding": True}})
    assert settings_of(sidecar, tmp_path).media_url is None


@pytest.mark.parametrize("role", ["encode", "prefill", "decode", "combined"])
def test_a_role_gets_the_flags_of_the_examples_that_run_on_real_vllm(role):
    script = subprocess.run(
        [ROOT / "examples" / "engine.sh", role, "model"],
        env={"VLLM": "echo", "EMBEDDINGS": "/embeddings", "PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
        check=True,
    )
    words = re.findall(r"\{.*?\}(?= --|\s*$)|\S+", script.stdout, re.DOTALL)
    expected = flags_of(words) | {"--host": "0.0.0.0"}
    if "--kv-events-config" in expected:
        expected["--kv-events-config"] |= {
            "endpoint": "tcp://*:5557",
            "replay_endpoint": "tcp://*:5657",
        }
    release = render("e-p-d", engines={"combined": GPU})
    container = release.container(f"engine-{role}")
    assert expected.items() <= flags_of(container["args"]).items()
    assert "/embeddings" in [mount["mountPath"] for mount in container["volumeMounts"]]
    if role in ("prefill", "decode"):
        variables = release.variables(f"engine-{role}", pod_ip="10.1.2.3")
        assert variables["VLLM_NIXL_SIDE_CHANNEL_HOST"] == "10.1.2.3"


def test_discovery_reads_from_a_pod_what_its_engine_was_told():
    release = render("prefix-lm", engines={"main": {"maxNumBatchedTokens": 1_048_576}})
    pod = release.pod("engine-main")
    pod["metadata"]["name"] = "engine"
    ready = [{"type": "Ready", "status": "True"}]
    pod["status"] = {"phase": "Running", "podIP": "10.1.2.3", "conditions": ready}
    server = server_in(msgspec.convert(pod, Pod), 1)
    flags = flags_of(release.container("engine-main")["args"])
    assert server.url == f"http://10.1.2.3:{flags['--port']}"
    assert str(server.max_num_batched_tokens) == flags["--max-num-batched-tokens"] == "1048576"
    assert server.ec_events == flags["--ec-events-config"]["endpoint"].replace("*", "10.1.2.3")


def test_render_servers_share_the_engines_image_model_and_flags_but_no_gpu():
    models = {"m": {"mm_processor_kwargs": {"fps": 1}}}
    release = render(H100, router={"config": {"models": models}})
    engine, renderer = release.container("engine-h100"), release.container("render")
    assert renderer["image"] == engine["image"]
    assert renderer["args"][:3] == ["launch", "render", engine["args"][1]]
    assert flags_of(renderer["args"]).items() <= flags_of(engine["args"]).items()
    assert {"--limit-mm-per-prompt", "--trust-request-mm-kwargs"} <= set(flags_of(renderer["args"]))
    assert "nvidia.com/gpu" not in renderer["resources"]["limits"]
    assert "--trust-request-mm-kwargs" not in render(H100).container("render")["args"]


def test_render_servers_beside_foreign_engines_are_found_by_name(tmp_path):
    release = render("existing-engines", render={"enabled": True}, vllm={"model": "m"})
    service = release.one("Service", "render")
    discovery = settings_of(release, tmp_path).discovery
    assert [(one.url, one.role) for one in discovery.dns] == [
        (f"http://{service['metadata']['name']}.llm.svc:8000", "render")
    ]
    assert service["spec"]["clusterIP"] == "None"
    assert discovery.kubernetes.selector == "app=vllm"


def test_a_pod_outlives_its_pause_and_its_drain():
    release = render(H100, router={"drainSeconds": 900}, vllm={"drainSeconds": 1200})
    engine_s = int(flags_of(release.container("engine-h100")["args"])["--shutdown-timeout"])
    drains = {"router": release.config["limits"]["drain_s"], "engine-h100": engine_s}
    assert drains == {"router": 900, "engine-h100": 1200}
    pause_s = release.container()["lifecycle"]["preStop"]["sleep"]["seconds"]
    for component, drain_s in drains.items():
        assert release.pod(component)["spec"]["terminationGracePeriodSeconds"] > pause_s + drain_s


def test_each_deployment_has_its_own_budget_and_one_owner_of_its_replicas():
    release = render(H100, engines={"h100-2": GPU})
    deployments = release.every("Deployment")
    scaled = [one["spec"]["scaleTargetRef"] for one in release.every("HorizontalPodAutoscaler")]
    assert [one["name"] for one in scaled] == ["warmroute-render"]
    assert {one["metadata"]["name"]: one["spec"].get("replicas") for one in deployments} == {
        "warmroute": 2,
        "warmroute-engine-h100": 4,
        "warmroute-engine-h100-2": None,
        "warmroute-render": None,
    }
    for deployment in deployments:
        labels = deployment["spec"]["template"]["metadata"]["labels"]
        for kind in ("PodDisruptionBudget", "Deployment"):
            owners = [
                one for one in release.every(kind) if selects(one["spec"]["selector"], labels)
            ]
            assert [one["metadata"]["name"] for one in owners] == [deployment["metadata"]["name"]]


def test_a_sidecar_is_private_and_the_service_leads_to_the_application():
    release = render("sidecar")
    assert release.config["host"] == "127.0.0.1"
    assert release.container()["restartPolicy"] == "Always"
    target = release.one("Service")["spec"]["ports"][0]["targetPort"]
    spec = release.pod()["spec"]
    containers = spec["containers"] + spec["initContainers"]
    ports = [port for one in containers for port in one["ports"] if port["name"] == target]
    assert [port["containerPort"] for port in ports] == [8080]


def test_monitoring_gets_every_dashboard_and_rule_unchanged(tmp_path):
    release = render(H100, "monitoring")
    files = sorted((CHART / "files" / "dashboards").glob("*.json"))
    assert files
    assert release.one("ConfigMap", "dashboards")["data"] == {
        f"warmroute-{file.name}": file.read_text() for file in files
    }
    rules = release.one("PrometheusRule")["spec"]
    assert rules == yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    subprocess.run([program("promtool"), "check", "rules", tmp_path / "rules.yaml"], check=True)


def test_monitors_lead_to_the_admin_port_and_to_the_engines():
    release = render(H100, "monitoring", router={"adminPort": 9999})
    monitor = release.one("ServiceMonitor")["spec"]
    (service,) = [
        one["spec"]
        for one in release.every("Service")
        if selects(monitor["selector"], one["metadata"]["labels"])
    ]
    assert service["ports"] == [{"name": monitor["endpoints"][0]["port"], "port": 9999}]
    assert service["selector"].items() <= release.pod()["metadata"]["labels"].items()
    engines = release.one("PodMonitor", "engines")["spec"]["selector"]
    scraped = [
        selects(engines, release.pod(component)["metadata"]["labels"])
        for component in ("engine-h100", "render", "router")
    ]
    assert scraped == [True, False, False]


MODEL = {"vllm": {"model": "m"}}
SAME_PORT = {"name": "app", "ports": [{"containerPort": 8000}]}
PREFIX_LM = {"config": {"models": {"m": {"prefix_lm": True}}}}


def pools(*roles):
    return {"engines": {role: GPU | {"role": role} for role in roles}} | MODEL


@pytest.mark.parametrize(
    ("values", "cure"),
    [
        ({"replicas": 3}, "replicas"),
        ({"router": {"replica": 3}}, "replica"),
        ({"router": {"replicas": "two"}}, "replicas"),
        ({"router": {"port": 80}}, "port"),
        ({"router": {"port": 9090}}, "must differ"),
        ({"router": {"config": {"backend_api_key": "k"}}}, "secrets.backendApiKey"),
        ({"router": {"config": {"tenants": {"a": {"api_key": "k"}}}}}, "secrets.tenants"),
        ({"router": {"config": {"port": 1234}}}, "use router.port"),
        ({"router": {"config": {"limits": {"drain_s": 5}}}}, "use router.drainSeconds"),
        ({"router": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "above its maxReplicas"),
        ({"secrets": {"tenants": {"name": "keys"}}}, "key"),
        ({"secrets": {"backendApiKey": "the-key-itself"}}, "backendApiKey"),
        ({"secrets": {"backendApiKey": {"name": "a", "key": "b"}}}, "name it in secrets.tenants"),
        (
            {"router": {"env": [{"name": "WARMROUTE_BACKEND_API_KEY", "value": "k"}]}},
            "name it in secrets.tenants",
        ),
        ({"networkPolicy": {"clients": [{}]}}, "clients"),
        ({"application": {"containers": [SAME_PORT]}}, "both use port 8000"),
        (
            {
                "application": {"containers": [{"name": "app"}]},
                "router": {"autoscaling": {"enabled": True}},
            },
            "resources.requests.cpu on app",
        ),
        ({"discovery": {"enabled": False}}, "no backend"),
        ({"engines": {"main": GPU}}, "need vllm.model"),
        ({"render": {"enabled": True}}, "need vllm.model"),
        ({"engines": {"main": {"replicas": 2}}} | MODEL, "resources"),
        ({"engines": {"Main_1": GPU}} | MODEL, "Main_1"),
        (pools("combined") | {"discovery": {"selector": "a=b"}}, "would not find these engines"),
        (pools("both"), "role"),
        (pools("encode"), "combined or prefill"),
        (pools("encode", "combined"), "vllm.embeddingsClaim"),
        (pools("prefill"), "need each other"),
        ({"engines": {"a": ON_SGLANG}} | MODEL, "need sglang.model"),
        ({"engines": {"a": ON_SGLANG | {"role": "encode"}}} | SGLANG_MODEL, "only vLLM"),
        (
            {"engines": {"p": ON_SGLANG | {"role": "prefill"}, "d": GPU | {"role": "decode"}}}
            | (MODEL | SGLANG_MODEL),
            "on the same engine",
        ),
        (pools("combined") | {"router": PREFIX_LM}, "engines.combined.maxNumBatchedTokens"),
        ({"vllm": {"args": ["--max_num_batched_tokens=9"]}}, "maxNumBatchedTokens"),
        ({"vllm": {"args": ["--max-model-len 4096"]}}, "write them as two"),
        ({"engines": {"a": GPU | {"args": ["--api-key", "k"]}}} | MODEL, "secrets.backendApiKey"),
    ],
)
def test_a_mistake_is_refused_by_name(values, cure):
    with pytest.raises(HelmError, match=re.escape(cure)):
        render(**values)


def test_one_release_runs_both_engines():
    pools = {role: ON_SGLANG | {"role": role} for role in ("prefill", "decode")}
    secrets = {
        "backendApiKey": {"name": "warmroute-keys", "key": "backend"},
        "tenants": {"name": "warmroute-keys", "key": "tenants"},
    }
    release = render(engines=pools | {"main": GPU}, secrets=secrets, **MODEL, **SGLANG_MODEL)

    assert release.container("engine-main")["command"] == ["vllm"]
    for role in pools:
        container = release.container(f"engine-{role}")
        assert container["command"] == ["sglang"]
        assert container["readinessProbe"]["httpGet"]["path"] == "/ready"
        assert flags_of(container["args"])["--disaggregation-mode"] == role
        assert "--api-key=$(SGLANG_API_KEY)" in container["args"]
        variables = release.variables(f"engine-{role}", SECRETS, "10.1.2.3")
        assert (variables["SGLANG_API_KEY"], variables["SGLANG_HOST_IP"]) == ("inner", "10.1.2.3")
