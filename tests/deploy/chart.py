"""The chart, as `helm` renders it."""

import json
import os
import re
import subprocess
from pathlib import Path

import yaml

from tests.deploy.tools import program
from tests.vllm.harness.install import CACHE

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts" / "warmroute"
EXAMPLES = {file.stem: file for file in sorted((CHART / "examples").glob("*.yaml"))}
GPU = {"resources": {"limits": {"nvidia.com/gpu": 1}}}


class HelmError(Exception):
    pass


def helm(*arguments, examples=(), values=None, kubeconfig=os.devnull):
    """It sees no cluster but the one in `kubeconfig`, whatever the user's own settings say."""
    files = [*(EXAMPLES[name] for name in examples), "-"]
    done = subprocess.run(
        [program("helm"), *arguments, *(f"--values={file}" for file in files)],
        input=json.dumps(values or {}),
        env={"KUBECONFIG": str(kubeconfig), "HOME": str(CACHE / "helm")},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise HelmError(done.stdout + done.stderr)
    return done.stdout


def render(*examples, release="warmroute", namespace="llm", **values):
    text = helm(
        *("template", release, CHART, "--namespace", namespace, "--kube-version=1.30.0"),
        examples=examples,
        values=values,
    )
    return Release([one for one in yaml.safe_load_all(text) if one])


class Release:
    def __init__(self, objects):
        self.objects = objects

    def every(self, kind):
        return [one for one in self.objects if one["kind"] == kind]

    def one(self, kind, component="router"):
        (found,) = [
            one
            for one in self.every(kind)
            if one["metadata"]["labels"]["app.kubernetes.io/component"] == component
        ]
        return found

    def pod(self, component="router"):
        return self.one("Deployment", component)["spec"]["template"]

    def container(self, component="router"):
        """The chart's own, not an application's."""
        spec = self.pod(component)["spec"]
        return spec.get("initContainers", spec["containers"])[0]

    @property
    def config(self):
        return yaml.safe_load(self.one("ConfigMap")["data"]["config.yaml"])

    def variables(self, component="router", secrets=None, pod_ip="127.0.0.1"):
        """The container's environment, as a kubelet makes it. `secrets` is by (name, key)."""
        found = {}
        for variable in self.container(component)["env"]:
            match variable.get("valueFrom"):
                case {"secretKeyRef": {"name": name, "key": key}}:
                    value = secrets[name, key]
                case {"fieldRef": {"fieldPath": "status.podIP"}}:
                    value = pod_ip
                case _:
                    value = re.sub(r"\$\((\w+)\)", lambda one: found[one[1]], variable["value"])
            found[variable["name"]] = value
        return found


def selects(selector, labels):
    """Whether a Kubernetes label selector matches."""
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        (labels.get(rule["key"]) in rule["values"])
        == {"In": True, "NotIn": False}[rule["operator"]]
        for rule in selector.get("matchExpressions", ())
    )
