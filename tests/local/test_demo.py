"""The demo as users meet it: with the real model, and from an installed package."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.test_demo import check_tables

pytestmark = pytest.mark.timeout(600)

CHECKOUT = Path(__file__).parents[2]
DEMO = (sys.executable, "-m", "router", "demo")
INSTALL = ("install", "--no-compile")


def run(*command, cwd=None, status=0, **variables):
    environment = {**os.environ, "PYTHONPATH": "", "COLUMNS": "80", **variables}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def test_the_real_model_reads_the_pictures():
    answers = check_tables(run(*DEMO).stdout)
    for word in ("APPLE", "RIVER", "TREE", "SUN"):
        assert word in answers[f"{word} word?"].upper()
    assert "blue" in answers["RIVER colour?"].lower()
    assert "square" in answers["RIVER shape?"].lower()


def test_a_model_that_cannot_be_downloaded_brings_an_offer_to_simulate(tmp_path):
    result = run(*DEMO, status=1, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    [line] = result.stderr.splitlines()
    assert "cannot download" in line
    assert "--simulated" in line


def test_the_base_install_runs_the_simulated_demo_outside_the_checkout(tmp_path):
    scripts = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", "--without-pip", scripts.parent)
    run(sys.executable, "-m", "pip", "--python", scripts / "python", *INSTALL, CHECKOUT)
    (tmp_path / "router.py").write_text("raise SystemExit('a file of the user was imported')")

    check_tables(run(scripts / "warmroute", "demo", "--simulated", cwd=tmp_path).stdout)
    assert "--simulated" in run(scripts / "warmroute", "demo", cwd=tmp_path, status=1).stderr
