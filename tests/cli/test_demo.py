import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import urllib.request

import aiohttp
import pytest
from click.testing import CliRunner

from router.cli.demo import demo
from router.tools.demo.children import DemoError, running
from router.tools.engine import download
from tests.support.ports import reserved_port

ROW = re.compile(r"^ *(\w+ \w+\?) +([AB]) +(\d+) +(\d+) +\d+ +(.*?) *$", re.MULTILINE)


def check_tables(output):
    """Returns the answers, by question."""
    rows = ROW.findall(output)
    assert len(rows) == 24, output
    ours, round_robin = rows[:12], rows[12:]
    assert [row[0] for row in ours] == [row[0] for row in round_robin]
    assert [row[1] for row in round_robin] in (list("AB" * 6), list("BA" * 6))
    for run in (ours, round_robin):
        # Each run starts cold: there is a hit only where it has sent that picture before.
        seen = set()
        for question, backend, predicted, actual, _ in run:
            visit = (question.split()[0], backend)
            assert (actual != "0") == (visit in seen)
            assert predicted == actual
            seen.add(visit)
    assert re.search(r"warmroute +8 of 12", output)
    assert re.search(r"1\. Keep the system prompt constant.*\n +messages\[0\] \(system\)", output)
    before, after = map(int, re.findall(r"(?:requests|more) had (\d+)%", output))
    assert before < 5 and after > 70
    assert [row[-1] for row in ours] == [row[-1] for row in round_robin]
    return {row[0]: row[-1] for row in ours}


@contextlib.contextmanager
def started(*options):
    """On leaving, checks that the demo has left no process behind."""
    command = [sys.executable, "-m", "router", "demo", "--simulated", *options]
    # A setting meant for another router must not reach the demo's.
    environment = {**os.environ, "WARMROUTE_POLICY": "round-robin", "COLUMNS": "80"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=environment, start_new_session=True
    ) as process:
        try:
            yield process
            process.wait()
            with pytest.raises(ProcessLookupError):
                os.killpg(process.pid, 0)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def read_until(process, words):
    output = ""
    while words not in output:
        line = process.stdout.readline()
        assert line, output
        output += line
    return output


def test_it_prints_both_runs_and_a_curl_line_that_works_until_ctrl_c():
    with started("--keep-running") as process:
        output = read_until(process, "Ctrl-C")
        check_tables(output)
        with urllib.request.urlopen(re.search(r"http://\S+/state", output)[0]) as reply:
            totals = json.load(reply)["totals"]
        sums = totals["verified"]
        assert sums["requests"] / 2 < totals["exact_checked"] == totals["exact_matched"]
        assert sums["predicted_cached_tokens"] == sums["actual_cached_tokens"]
        assert 0 < sums["actual_cached_tokens"] <= sums["best_cached_tokens"]
        _, _, url, _, header, _, body = shlex.split(re.search(r"^curl .*", output, re.M)[0])
        request = urllib.request.Request(url, body.encode(), dict([header.split(": ")]))
        predictions = []
        for _ in range(2):
            with urllib.request.urlopen(request) as reply:
                reply.read()
                predictions.append(reply.headers["x-warmroute-cached-tokens"])
        assert predictions == ["0", "16"]
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 130


def test_it_stops_its_children_when_terminated_midway():
    with started() as process:
        read_until(process, "Starting the router")
        process.terminate()
    assert process.returncode == 130


async def test_a_child_that_fails_is_quoted():
    port = reserved_port()
    async with (
        aiohttp.ClientSession() as session,
        running("engine A", port, ["engine", "--speed", "2"]) as child,
    ):
        with pytest.raises(DemoError, match=r"engine A exited with status 2\n.*needs --simulated"):
            await child.until_ready(session, "/health")


def test_without_the_extra_it_offers_the_simulation(monkeypatch):
    monkeypatch.setattr(download, "find_spec", lambda name: None)
    result = CliRunner().invoke(demo)
    assert result.exit_code == 1
    assert "`local` extra" in result.output
    assert "--simulated" in result.output
    assert "Fetching" not in result.output
