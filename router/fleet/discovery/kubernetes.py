"""Pods with given labels, or those of an InferencePool.

Every watch begins with a full list, so no lost event outlives it.
"""

import asyncio
import contextlib
import functools
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable
from itertools import chain
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from kubernetes_asyncio import client, config

from router.fleet.discovery import pools
from router.fleet.discovery.pods import Metadata, Pod, server_in
from router.fleet.discovery.source import DiscoveryError, Listings, SetupError
from router.log import log
from router.settings import BackendSettings, Settings
from router.tasks import cancel_all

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
    def __init__(self, settings: Settings, pause_s: float, errors: Counter[str]) -> None:
        self._settings = settings.discovery.kubernetes
        self._must_fail_closed = bool(settings.tenants) and settings.picker_port is not None
        self._pause_s = pause_s
        self._errors = errors
        self._pool: pools.PoolSpec | None = None
        self._servers: dict[str, list[BackendSettings]] = {}  # by pod name
        self._problems: dict[str, str] = {}

    async def watch(self) -> Listings:
        while True:
            access, home = await _credentials()  # anew each time, since tokens rotate
            namespace = self._settings.namespace or home
            follow = self._follow_pool if self._settings.pool else self._follow_pods
            try:
                async with (
                    client.ApiClient(access) as api,
                    contextlib.aclosing(follow(api, namespace)) as listings,
                ):
                    async for servers in listings:
                        yield servers
            except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
                problem = f"the Kubernetes API at {access.host} {_describe(error)}"
                raise DiscoveryError(problem) from None
            await asyncio.sleep(self._pause_s)

    async def _follow_pool(self, api: client.ApiClient, namespace: str) -> Listings:
        """Its pods, until it changes."""
        name = self._settings.pool
        request = functools.partial(
            client.CustomObjectsApi(api).list_namespaced_custom_object,
            *(pools.GROUP, pools.VERSION, namespace, pools.PLURAL),
            field_selector=f"metadata.name={name}",  # so that a Role for this name alone will do
        )
        async with _ask(request, pools.PLURAL, namespace) as reply:
            listed = msgspec.json.decode(await reply.read(), type=pools.PoolList)
        if not listed.items:
            if self._servers:
                self._replace([])
                yield []
            raise DiscoveryError(f"namespace {namespace} has no InferencePool named {name}")
        spec = listed.items[0].spec
        if spec.fails_open and self._must_fail_closed:
            problem = (
                f"the InferencePool {name} fails open, which would let callers past the tenants' "
                "keys and into each other's caches; set its failureMode to FailClose"
            )
            if not self._pool:
                raise SetupError(problem)
            log.warning("Tenants are at risk: %s", problem)
        self._pool = spec
        async with (
            _ask(request, pools.PLURAL, namespace, listed.metadata.resource_version) as reply,
            contextlib.aclosing(self._follow_pods(api, namespace)) as listings,
        ):
            changed = asyncio.create_task(_until_changed(reply, spec))
            listing = asyncio.create_task(anext(listings, None))
            try:
                while True:
                    await asyncio.wait([changed, listing], return_when=asyncio.FIRST_COMPLETED)
                    if changed.done() or (servers := listing.result()) is None:
                        return
                    yield servers
                    listing = asyncio.create_task(anext(listings, None))
            finally:
                await cancel_all([changed, listing])

    async def _follow_pods(self, api: client.ApiClient, namespace: str) -> Listings:
        selector = self._pool.label_selector if self._pool else self._settings.selector
        request = functools.partial(
            client.CoreV1Api(api).list_namespaced_pod, namespace, label_selector=selector or ""
        )
        async with _ask(request, "pods", namespace) as reply:
            listed = msgspec.json.decode(await reply.read(), type=_PodList)
        self._replace(listed.items or [])
        async with _ask(request, "pods", namespace, listed.metadata.resource_version) as reply:
            yield list(chain(*self._servers.values()))
            async for line in reply.content:
                change = msgspec.json.decode(line, type=_Change)
                if change.type == "ERROR":  # such as a version that is too old
                    break
                pod = msgspec.json.decode(change.object, type=Pod)
                self._note(pod, is_gone=change.type == "DELETED")
                yield list(chain(*self._servers.values()))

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
            if not is_gone and (servers := self._servers_in(pod)):
                self._servers[name] = servers
        except ValueError as error:
            self._problems[name] = str(error)
            self._errors["kubernetes"] += 1
            if str(error) != told:
                log.warning("Pod %s gets no traffic: %s", name, error)

    def _servers_in(self, pod: Pod) -> list[BackendSettings]:
        if self._pool:
            return self._pool.servers_in(pod)
        return [server] if (server := server_in(pod, self._settings.port)) else []


async def _until_changed(watch: aiohttp.ClientResponse, spec: pools.PoolSpec) -> None:
    """Or until the watch ends. Gateways write to a pool's status, which changes nothing here."""
    async for line in watch.content:
        change = msgspec.json.decode(line, type=_Change)
        if change.type != "MODIFIED":
            return
        if msgspec.json.decode(change.object, type=pools.Pool).spec != spec:
            return


@contextlib.asynccontextmanager
async def _ask(
    request: Callable[..., Any], plural: str, namespace: str, watch_from: str | None = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    options: dict[str, Any] = {"_request_timeout": PATIENCE_S}
    if watch_from is not None:
        options = {"watch": True, "resource_version": watch_from, "timeout_seconds": WATCH_S}
        options["_request_timeout"] = WATCH_S + PATIENCE_S
    # The raw reply, since the library's own models would hold up the event loop.
    async with await request(_preload_content=False, **options) as reply:
        if reply.status != 200:
            raise _refusal(reply.status, await reply.read(), plural, namespace)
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


def _refusal(status: int, body: bytes, plural: str, namespace: str) -> DiscoveryError:
    try:
        said = " ".join(msgspec.json.decode(body, type=_Refusal).message.split())
    except msgspec.DecodeError:
        said = ""
    if status == 400:
        key = "selector" if plural == "pods" else "pool"
        return SetupError(f"Kubernetes refuses discovery.kubernetes.{key}: {said}")
    if status == 404 and plural == pools.PLURAL:
        return SetupError(f"the cluster lacks the CRD of {pools.GROUP}/v1 InferencePool")
    if status in (401, 403):
        return DiscoveryError(
            f"Kubernetes answers {status} ({said}); the router's account needs "
            f"list and watch on {plural} in namespace {namespace}"
        )
    return DiscoveryError(f"Kubernetes answers {status} when asked for {plural}: {said}")


def _describe(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientSSLError):
        return "has a certificate that the credentials do not trust"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "accepts no connection"
    return "timed out" if isinstance(error, TimeoutError) else "broke off its answer"
