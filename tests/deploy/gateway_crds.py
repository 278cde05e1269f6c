"""The Gateway API's CRDs, which are on neither PyPI nor conda-forge.

Put the YAML files of a release of the Gateway API, and of one of its Inference Extension, into a
folder, and name it in GATEWAY_CRDS. Without it, stand-ins take any spec.
"""

import contextlib
import os
from pathlib import Path

import yaml

from tests.deploy.cluster import ApiServerError
from tests.vllm.harness.process import wait_until

KINDS = {"HTTPRoute": "gateway.networking.k8s.io", "InferencePool": "inference.networking.k8s.io"}
FOLDER = os.environ.get("GATEWAY_CRDS")


def define_gateway_kinds(cluster):
    if not FOLDER:
        for kind, group in KINDS.items():
            cluster.define(group, kind)
        return
    texts = [file.read_text() for file in Path(FOLDER).glob("*.yaml")]
    found = {
        one["metadata"]["name"]: one for text in texts for one in yaml.safe_load_all(text) if one
    }
    for kind, group in KINDS.items():
        plural = f"{kind.lower()}s"
        cluster.create(found[f"{plural}.{group}"])

        def is_served(path=f"/apis/{group}/v1/{plural}"):
            with contextlib.suppress(ApiServerError):
                return cluster.ask("GET", path)

        wait_until(is_served, kind)
