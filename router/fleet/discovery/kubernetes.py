"""Pods with given labels. Every watch begins with a full list, so no lost event outlives it."""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from kubernetes_asyncio import client, config

from router.fleet.discovery.pods import Metadata, Pod, server_in
from router.fleet.discovery.source import DiscoveryError, Listings, SetupError
from router.log import log
from router.settings import BackendSettings, KubernetesSettings

# Also how long a connection that died without a word can hide a change.
WATCH_S = 60
PATIENCE_S = 10
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class _PodList(msgspec.Struct):
    metadata: Metadata
    items: list[Pod] | None = None


class _Change(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Refusal(msgspec.Struct):
    message: str = ""


class PodWatcher:
    def __init__(self, settings: KubernetesSettings, pause_s: float, errors: Counter[str]) -> None:
        self._settings = settings
        self._pause_s = pause_s
        self._errors = errors
        self._servers: dict[str, BackendSettings] = {}  # by pod name
        self._problems: dict[str, str] = {}

    async def watch(self) -> Listings:
        while True:
            access, home = await _credentials()  # anew each time, since tokens rotate
            namespace = self._settings.namespace or home
            try:
                async with client.ApiClient(access) as api:
                    async with self._ask(api, namespace) as reply:
                        listed = msgspec.json.decode(await reply.read(), type=_PodList)
                    self._replace(listed.items or [])
                    async with self._ask(api, namespace, listed.metadata.resource_version) as reply:
                        yield list(self._servers.values())
                        async for line in reply.content:
                            change = msgspec.json.decode(line, type=_Change)
                            if change.type == "ERROR":  # such as a version that is too old
                                break
                            pod = msgspec.json.decode(change.object, type=Pod)
                            self._note(pod, is_gone=change.type == "DELETED")
                            yield list(self._servers.values())
            except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
                problem = f"the Kubernetes API at {access.host} {_describe(error)}"
                raise DiscoveryError(problem) from None
            await asyncio.sleep(self._pause_s)

    def _replace(self, pods: list[Pod]) -> None:
        names = {pod.metadata.name for pod in pods}
        self._servers = {}
        self._problems = {name: text for name, text in self._problems.items() if name in names}
        for pod in pods:
            self._note(pod)

    def _note(self, pod: Pod, is_gone: bool = False) -> None:
        name = pod.metadata.name
        self._servers.pop(name, None)
        told = self._problems.pop(name, None)
        try:
            if not is_gone and (server := server_in(pod, self._settings.port)):
                self._servers[name] = server
        except ValueError as error:
            self._problems[name] = str(error)
            self._errors["kubernetes"] += 1
            if str(error) != told:
                log.warning("Pod %s gets no traffic: %s", name, error)

    @contextlib.asynccontextmanager
    async def _ask(
        self, api: client.ApiClient, namespace: str, watch_from: str | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        options: dict[str, Any] = {"_request_timeout": PATIENCE_S}
        if watch_from is not None:
            options = {"watch": True, "resource_version": watch_from, "timeout_seconds": WATCH_S}
            options["_request_timeout"] = WATCH_S + PATIENCE_S
        # The raw reply, since the library's own models would hold up the event loop.
        reply: Any = await client.CoreV1Api(api).list_namespaced_pod(
            namespace,
            label_selector=self._settings.selector or "",
            _preload_content=False,
            **options,
        )
        async with reply:
            if reply.status != 200:
                raise _refusal(reply.status, await reply.read(), namespace)
            yield reply


async def _credentials() -> tuple[client.Configuration, str]:
    """Also the namespace that they belong to."""
    access, file = client.Configuration(), os.environ.get("KUBECONFIG")
    try:
        if not file and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(access)
            return access, _OWN_NAMESPACE.read_text().strip()
        loader = await config.load_kube_config(file, None, access, persist_config=False)
        context: Any = loader.current_context
        return access, context["context"].get("namespace") or "default"
    except Exception as error:  # a malformed kubeconfig fails in many ways
        reason = error if isinstance(error, config.ConfigException) else type(error).__name__
        raise SetupError(
            f"discovery.kubernetes has no usable credentials ({reason}); "
            "give the pod a service account token, or set KUBECONFIG"
        ) from None


def _refusal(status: int, body: bytes, namespace: str) -> DiscoveryError:
    try:
        said = " ".join(msgspec.json.decode(body, type=_Refusal).message.split())
    except msgspec.DecodeError:
        said = ""
    if status == 400:
        return SetupError(f"Kubernetes refuses discovery.kubernetes.selector: {said}")
    if status in (401, 403):
        return DiscoveryError(
            f"Kubernetes answers {status} ({said}); the router's account needs "
            f"list and watch on pods in namespace {namespace}"
        )
    return DiscoveryError(f"Kubernetes answers {status} when asked for pods: {said}")


def _describe(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientSSLError):
        return "has a certificate that the credentials do not trust"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "accepts no connection"
    return "timed out" if isinstance(error, TimeoutError) else "broke off its answer"
