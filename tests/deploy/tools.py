"""The programs that these tests need: from PATH, or else installed on first use."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.vllm.harness.install import CACHE, cache_lock

CONDA_FORGE = {
    "docker-compose": "docker-compose",
    "etcd": "etcd",
    "helm": "kubernetes-helm",
    "kube-apiserver": "kubernetes-server",
}
# conda-forge's Prometheus comes without promtool.
DEBIAN = {"chromium": "chromium", "prometheus": "prometheus", "promtool": "prometheus"}


class MissingProgramError(RuntimeError):
    pass


@functools.cache
def program(name: str) -> Path:
    if name not in CONDA_FORGE | DEBIAN:
        raise ValueError(f"{name} is none of {', '.join(CONDA_FORGE | DEBIAN)}")
    if found := shutil.which(name):
        return Path(found)
    if name in CONDA_FORGE:
        return _from_conda_forge(name, CONDA_FORGE[name])
    return _from_debian(name, DEBIAN[name])


def _from_conda_forge(name: str, package: str) -> Path:
    home = CACHE / "programs" / package
    stamp = home / "installed"
    with cache_lock("programs"):
        if not stamp.exists():
            if not shutil.which("micromamba"):
                raise MissingProgramError(
                    f"put {name} on PATH, or micromamba, which gets it from conda-forge"
                )
            # What an interrupted install left would make micromamba refuse the folder.
            shutil.rmtree(home, ignore_errors=True)
            _install(
                name,
                *("micromamba", "create", "--yes", "--quiet", "--prefix", str(home)),
                *("--override-channels", "--channel", "conda-forge", package),
            )
            stamp.touch()
    return _present(name, shutil.which(name, path=home / "bin"))


def _from_debian(name: str, package: str) -> Path:
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        raise MissingProgramError(f"put {name} on PATH; on Debian: sudo apt-get install {package}")
    with cache_lock("programs"):
        if not shutil.which(name):
            apt = ("apt-get", "--quiet", "--yes", "--option", "DPkg::Lock::Timeout=300")
            _install(name, *apt, "update")
            _install(name, *apt, "install", "--no-install-recommends", package)
    return _present(name, shutil.which(name))


def _install(name: str, *command: str) -> None:
    print(f"Installing {name}: {' '.join(command)}", file=sys.stderr)
    done = subprocess.run(
        command,
        env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise MissingProgramError(f"cannot install {name}:\n{(done.stdout + done.stderr)[-2000:]}")


def _present(name: str, found: str | None) -> Path:
    if not found:
        raise MissingProgramError(f"the package that should hold {name} does not")
    return Path(found)


if __name__ == "__main__":
    # Lets the installs happen before the tests, and so outside their time limits.
    for wanted in sys.argv[1:] or CONDA_FORGE | DEBIAN:
        print(program(wanted))
