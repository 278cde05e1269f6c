"""Who reaches what, by the rules that Kubernetes gives for NetworkPolicy. Nothing enforces them."""

import pytest

from tests.deploy.chart import render, selects

STRANGER = ("llm", {"app": "other"})
PROMETHEUS = ("monitoring", {"app": "prometheus"})
CLIENTS = {"clients": [{"podSelector": {"matchLabels": {"app": "client"}}}]}


def pod(release, component):
    return "llm", release.pod(component)["metadata"]["labels"]


def is_peer(peer, namespace, labels):
    own = {"matchLabels": {"kubernetes.io/metadata.name": "llm"}}
    return selects(peer.get("podSelector", {}), labels) and selects(
        peer.get("namespaceSelector", own), {"kubernetes.io/metadata.name": namespace}
    )


def reached(release, source, component, ports):
    policies = [
        one["spec"]
        for one in release.every("NetworkPolicy")
        if selects(one["spec"]["podSelector"], pod(release, component)[1])
    ]
    rules = [
        rule
        for policy in policies
        for rule in policy["ingress"]
        if not rule.get("from") or any(is_peer(peer, *source) for peer in rule["from"])
    ]
    if not policies or any(not rule.get("ports") for rule in rules):
        return ports
    return ports & {port["port"] for rule in rules for port in rule["ports"]}


@pytest.fixture(scope="module")
def fleet():
    return render("e-p-d", "monitoring", render={"enabled": True})


@pytest.mark.parametrize("component", ["engine-encode", "engine-prefill", "render"])
def test_only_routers_reach_event_ports(fleet, component):
    ports = {8000, 5557, 5558, 5657, 6558}
    assert reached(fleet, pod(fleet, "router"), component, ports) == ports
    assert reached(fleet, PROMETHEUS, component, ports) == {8000}
    assert reached(fleet, STRANGER, component, ports) == set()
    assert reached(fleet, pod(render(release="other"), "router"), component, ports) == set()


def test_decoders_reach_prefillers_on_any_port(fleet):
    ports = {5600, 41234}
    assert reached(fleet, pod(fleet, "engine-decode"), "engine-prefill", ports) == ports
    assert reached(fleet, pod(fleet, "render"), "engine-prefill", ports) == set()


def test_monitoring_reaches_the_admin_port_and_strangers_do_not(fleet):
    assert reached(fleet, PROMETHEUS, "router", {8000, 9090}) == {8000, 9090}
    assert reached(fleet, STRANGER, "router", {8000, 9090}) == {8000}


def test_an_empty_list_of_monitors_admits_nobody():
    release = render("e-p-d", "monitoring", networkPolicy={"monitoring": []})
    assert reached(release, PROMETHEUS, "router", {9090}) == set()
    assert reached(release, PROMETHEUS, "engine-decode", {8000}) == set()


def test_named_clients_shut_out_strangers_but_not_engines_that_pull_pixels():
    release = render("e-p-d", networkPolicy=CLIENTS)
    assert reached(release, STRANGER, "router", {8000}) == set()
    assert reached(release, ("llm", {"app": "client"}), "router", {8000, 9090}) == {8000}
    assert reached(release, pod(release, "engine-encode"), "router", {8000}) == {8000}


def test_a_sidecars_pod_opens_only_the_applications_ports():
    ports = {8000, 8080, 9090}
    assert reached(render("sidecar"), STRANGER, "router", ports) == {8080}
    worker = render(application={"containers": [{"name": "worker", "image": "worker"}]})
    assert reached(worker, STRANGER, "router", ports) == set()
