"""Runs the router's container of a rendering as a local process."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import aiohttp

from tests.support.router import RouterClient
from tests.vllm.harness.process import Server, free_port

WARMROUTE = (sys.executable, "-m", "router")


class RouterProcess(Server):
    ready_path = "/state"

    def __init__(self, arguments, variables, admin_port, log):
        super().__init__([*WARMROUTE, *arguments], variables, admin_port, log)

    def send(self, number):
        self._process.send_signal(number)

    def run(self, *arguments):
        """As `kubectl exec` would."""
        command = [*WARMROUTE, *arguments]
        return subprocess.run(command, env=self._environment, capture_output=True, text=True)


def free_ports():
    """Values for `router`."""
    return {"port": free_port(), "adminPort": free_port()}


async def start_router_pod(stack, folder, release, kubeconfig=None, secrets=None):
    """Only paths and the listening address differ. The client's `inside` is the process."""
    container, spec = release.container(), release.pod()["spec"]
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    maps = {one["metadata"]["name"]: one["data"] for one in release.every("ConfigMap")}

    def rebase(text):
        return text.replace("/etc/warmroute", f"{folder}/etc/warmroute")

    for mount in container["volumeMounts"]:
        match volumes[mount["name"]]:
            case {"configMap": {"name": name}}:
                files = maps[name]
            case {"secret": {"secretName": name}}:
                files = {key: text for (owner, key), text in secrets.items() if owner == name}
            case _:
                continue
        for name, text in files.items():
            file = Path(rebase(mount["mountPath"]), name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(rebase(text))

    variables = {name: rebase(text) for name, text in release.variables(secrets=secrets).items()}
    variables |= {"WARMROUTE_HOST": "127.0.0.1", "WARMROUTE_ADMIN_HOST": "127.0.0.1"}
    variables["KUBECONFIG"] = str(kubeconfig or os.devnull)
    port, admin_port = release.config["port"], release.config["admin_port"]
    process = RouterProcess(container["args"], variables, admin_port, folder / "router.log")
    stack.callback(lambda: print(process.log_tail()))
    stack.callback(process.kill)
    process.start()
    await asyncio.to_thread(process.wait_ready, 30)
    http = await stack.enter_async_context(aiohttp.ClientSession())
    return RouterClient(http, f"http://127.0.0.1:{port}", process.url, process)
