"""The image and the compose file, as far as they can be checked without a container engine."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml
from yarl import URL

from tests.deploy.chart import ROOT, render
from tests.deploy.router_pod import WARMROUTE
from tests.deploy.tools import program
from tests.vllm.harness.process import Server, fetch, free_port, running, wait_until

DOCKERFILE = (ROOT / "Dockerfile").read_text()


@pytest.fixture(scope="module")
def services():
    command = [
        program("docker-compose"),
        "--file",
        ROOT / "compose.yaml",
        "config",
        "--format=json",
    ]
    return json.loads(subprocess.check_output(command, env={}))["services"]


def test_the_files_that_the_image_copies_build_the_whole_package(tmp_path):
    copies = re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.MULTILINE)
    copied = " ".join(copies).split()
    assert {f"!{name}" for name in copied} <= set((ROOT / ".dockerignore").read_text().split())
    for name in copied:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, tmp_path / name, ignore=lambda *_: ["__pycache__"])
        else:
            shutil.copy(ROOT / name, tmp_path)
    subprocess.run(
        [sys.executable, "-m", "uv", "build", "--quiet", "--wheel", tmp_path], check=True
    )
    (built,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(built) as wheel:
        names = wheel.namelist()
        metadata = wheel.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    files = [file for file in (tmp_path / "router").rglob("*") if file.is_file()]
    assert {str(file.relative_to(tmp_path)) for file in files} <= set(names)
    for extra in re.search(r"'\.\[(.*)\]'", DOCKERFILE)[1].split(","):
        assert f"Provides-Extra: {extra}\n" in metadata
    version = re.search(r"^Version: (.*)$", metadata, re.MULTILINE)[1]
    assert render().container()["image"] == f"warmroute:{version}"


def test_nothing_is_published_beyond_loopback_and_every_mount_exists(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    mounts = {one["target"]: ROOT / one["source"] for one in services["grafana"]["volumes"]}
    assert all(source.exists() for source in mounts.values())
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    folder, _, name = home.rpartition("/")
    assert (mounts[folder] / name).is_file()
    providers = mounts["/etc/grafana/provisioning/dashboards/warmroute.yaml"].read_text()
    assert yaml.safe_load(providers)["providers"][0]["options"]["path"] == folder


def test_the_services_commands_bring_cache_hits_into_prometheus(services, tmp_path):
    ports = {port: free_port() for port in ("8000", "8001", "8002", "9090")}

    def locally(text):
        text = text.replace("0.0.0.0", "127.0.0.1").replace("router:", "127.0.0.1:")
        return re.sub(r"\b(800[012]|9090)\b", lambda port: str(ports[port[0]]), text)

    def process(name, port, *flags):
        command = [*WARMROUTE, *map(locally, [*services[name]["command"], *flags])]
        given = services[name].get("environment", {})
        variables = {key: locally(value) for key, value in given.items()}
        return Server(command, variables, ports[port], tmp_path / f"{name}.log")

    router = process("router", "8000", "--port=8000", "--admin-port=9090")
    router.ready_path = "/ready"
    for mount in services["prometheus"]["volumes"]:
        text = locally((ROOT / mount["source"]).read_text())
        # Prometheus would otherwise take most of the test's time to see a first sample.
        text = text.replace("scrape_interval: 5s", "scrape_interval: 1s")
        (tmp_path / mount["target"].removeprefix("/etc/prometheus/")).write_text(text)
    port = free_port()
    command = [
        *(program("prometheus"), f"--config.file={tmp_path}/prometheus.yml"),
        *(f"--storage.tsdb.path={tmp_path}/data", f"--web.listen-address=127.0.0.1:{port}"),
    ]
    prometheus = Server(command, {}, port, tmp_path / "prometheus.log")
    prometheus.ready_path = "/-/ready"

    def series(query):
        url = URL(f"{prometheus.url}/api/v1/query").with_query(query=query)
        return len(fetch(str(url)).json()["data"]["result"])

    with contextlib.ExitStack() as stack:
        engines = process("engine-1", "8001"), process("engine-2", "8002")
        stack.enter_context(running(*engines, router, prometheus))
        traffic = process("traffic", "8000")
        stack.callback(traffic.kill)
        traffic.start()
        wait_until(lambda: series("up == 1") == 3, "every target")
        wait_until(lambda: series("warmroute_events_live == 1") == 2, "both engines' events")
        wait_until(
            lambda: series("warmroute_verified_actual_cached_tokens_total > 0"), "a verified hit"
        )
        assert fetch(f"{prometheus.url}/api/v1/rules").json()["data"]["groups"]
