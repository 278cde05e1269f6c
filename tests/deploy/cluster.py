"""A real kube-apiserver over etcd, on loopback, with RBAC and Pod Security admission.

There is no controller and no kubelet, so the tests make pods and report their status themselves.
"""

import contextlib
import itertools
import json
import secrets
import ssl
import urllib.error
import urllib.request

import trustme
import yaml
from yarl import URL

from tests.deploy.chart import CHART, Release, helm
from tests.deploy.tools import program
from tests.vllm.harness.process import Server, free_port, running, wait_until

_numbers = itertools.count()


class ApiServerError(Exception):
    pass


class Cluster:
    def __init__(self, folder):
        self._folder = folder
        self._admin_token = secrets.token_hex()
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.crt")
        authority.private_key_pem.write_to_path(folder / "accounts.key")
        serving = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        serving.write_to_path(folder / "serving.pem")
        (folder / "tokens.csv").write_text(f"{self._admin_token},admin,admin,system:masters\n")
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(
                context=ssl.create_default_context(cafile=folder / "ca.crt")
            ),
        )
        store_port, port = free_port(), free_port()
        store, peer = f"http://127.0.0.1:{store_port}", f"http://127.0.0.1:{free_port()}"
        etcd = [
            *(program("etcd"), f"--data-dir={folder / 'etcd'}", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            f"--initial-cluster=default={peer}",
        ]
        self._etcd = Server(etcd, {}, store_port, folder / "etcd.log")
        flags = [
            *(f"--etcd-servers={store}", "--bind-address=127.0.0.1"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            f"--tls-cert-file={folder / 'serving.pem'}",
            f"--tls-private-key-file={folder / 'serving.pem'}",
            *(f"--token-auth-file={folder / 'tokens.csv'}", "--authorization-mode=RBAC"),
            f"--service-account-key-file={folder / 'accounts.key'}",
            f"--service-account-signing-key-file={folder / 'accounts.key'}",
            "--service-account-issuer=https://127.0.0.1",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--disable-admission-plugins=ServiceAccount",
        ]
        self.url = f"https://127.0.0.1:{port}"
        command = [program("kube-apiserver"), f"--secure-port={port}", *flags]
        self._api = Server(command, {}, port, folder / "kube-apiserver.log")

    @contextlib.contextmanager
    def running(self):
        with running(self._etcd):
            try:
                self.start_api_server()
                yield self
            finally:
                self.kill_api_server()

    def start_api_server(self):
        def is_ready():
            with contextlib.suppress(OSError, ApiServerError):
                return self.ask("GET", "/readyz") == "ok"

        self._api.start()
        try:
            wait_until(is_ready, "the API server", timeout_s=120)
        except TimeoutError as error:
            error.add_note(self._api.log_tail())
            raise

    def kill_api_server(self):
        self._api.kill()

    def ask(self, method, path, body=None):
        """As the administrator. A warning is an error too: it tells of an unknown field."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = urllib.request.Request(
            self.url + path,
            None if body is None else json.dumps(body).encode(),
            {"Authorization": f"Bearer {self._admin_token}", "Content-Type": kind},
            method=method,
        )
        try:
            reply = self._opener.open(request, timeout=30)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            text = reply.read().decode()
            if reply.status >= 300 or reply.headers["Warning"]:
                raise ApiServerError(f"{method} {path}: {reply.headers['Warning'] or text}")
            return json.loads(text) if text.startswith("{") else text

    def create(self, thing, dry_run=False):
        group, kind = thing["apiVersion"], thing["kind"].lower()
        path = "/api/v1" if group == "v1" else f"/apis/{group}"
        if namespace := thing["metadata"].get("namespace"):
            path += f"/namespaces/{namespace}"
        plural = f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s"
        query = "?fieldValidation=Strict" + "&dryRun=All" * dry_run
        return self.ask("POST", f"{path}/{plural}{query}", thing)

    def new_namespace(self):
        """It admits only pods that meet the `restricted` standard."""
        name = f"test-{next(_numbers)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": name, "labels": labels}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        return name

    def define(self, group, kind):
        """A stand-in for an operator's resource. Only its metadata is checked."""
        plural = f"{kind.lower()}s"
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        approval = {"api-approved.kubernetes.io": "unapproved, a stand-in"}  # for k8s.io groups
        version = {"name": "v1", "served": True, "storage": True}
        self.create(
            {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": f"{plural}.{group}", "annotations": approval},
                "spec": {
                    "group": group,
                    "scope": "Namespaced",
                    "names": {"kind": kind, "plural": plural},
                    "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
                },
            }
        )

        def is_served():
            with contextlib.suppress(ApiServerError):
                return self.ask("GET", f"/apis/{group}/v1/{plural}")

        wait_until(is_served, kind)

    def install(self, namespace, *examples, **values):
        """Installs or upgrades the release `warmroute`."""
        report = helm(
            *("upgrade", "--install", "warmroute", CHART, "--namespace", namespace, "-o", "json"),
            # Fetching that schema takes seconds. `create` has the server check the fields.
            "--disable-openapi-validation",
            examples=examples,
            values=values,
            kubeconfig=self._kubeconfig(self._admin_token, namespace),
        )
        return Release([one for one in yaml.safe_load_all(json.loads(report)["manifest"]) if one])

    def kubeconfig_of(self, namespace, account):
        """With a token such as the account's pods get."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self._kubeconfig(self.ask("POST", path, {"spec": {}})["status"]["token"], namespace)

    def _kubeconfig(self, token, namespace):
        file = self._folder / f"kubeconfig-{next(_numbers)}"
        cluster = {"server": self.url, "certificate-authority": str(self._folder / "ca.crt")}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
        }
        file.touch(0o600)
        file.write_text(yaml.safe_dump(config))
        return file

    def start_pod(self, namespace, template, server, ready=True):
        """A pod of `template` that runs at the address of `server`."""
        address = URL(server.url)
        metadata = template["metadata"] | {"namespace": namespace, "generateName": "pod-"}
        annotations = metadata.get("annotations", {}) | {"warmroute/port": str(address.port)}
        # Nothing of the test's listens there.
        annotations.pop("warmroute/ec-events-port", None)
        made = self.create(
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": metadata | {"annotations": annotations},
                # Only a pod that is on a node is deleted gracefully.
                "spec": template["spec"] | {"nodeName": "node"},
            }
        )
        pod = Pod(self, f"/api/v1/namespaces/{namespace}/pods/{made['metadata']['name']}")
        pod.report(phase="Running", podIP=address.host, podIPs=[{"ip": address.host}])
        pod.set_ready(ready)
        return pod


class Pod:
    def __init__(self, cluster, path):
        self._cluster, self._path = cluster, path

    def report(self, **status):
        self._cluster.ask("PATCH", f"{self._path}/status", {"status": status})

    def set_ready(self, ready):
        self.report(conditions=[{"type": "Ready", "status": str(ready)}])

    def label(self, labels):
        self._cluster.ask("PATCH", self._path, {"metadata": {"labels": labels}})

    def delete(self):
        """It stays, Ready and terminating, as it would until its process ends."""
        assert self._cluster.ask("DELETE", self._path)["metadata"]["deletionTimestamp"]

    def remove(self):
        self._cluster.ask("DELETE", f"{self._path}?gracePeriodSeconds=0")
