import asyncio
import contextlib
import json
import signal
import sys

import pytest
from click.testing import CliRunner

from router.cli.bench import bench
from tests.support.ports import reserved_port
from tests.tools.loadtest.servers import fast_engine, serving, stream


@contextlib.asynccontextmanager
async def benchmarking(*arguments):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "router", "bench", *map(str, arguments), stdout=pipe, stderr=pipe
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()


async def test_a_trace_against_two_targets_gives_tables_json_and_html(tmp_path):
    trace, results, page = (tmp_path / name for name in ("t.jsonl", "r.json", "r.html"))
    trace.write_text('{"timestamp": 0, "input_length": 99, "output_length": 2, "hash_ids": [1]}')
    options = ["--workload", trace, "--warmup", 0, "--json", results, "--html", page]
    async with (
        fast_engine() as engine,
        benchmarking(f"new={engine.url}", f"old={engine.url}/v1/", *options) as process,
    ):
        out, err = await process.communicate()
    assert process.returncode == 0, err
    assert b"TTFT" in out
    saved = json.loads(results.read_text())
    assert saved["settings"]["targets"] == {"new": engine.url, "old": engine.url}
    assert [(step["target"], step["succeeded"]) for step in saved["steps"]] == [
        ("new", 1),
        ("old", 1),
    ]
    assert "<svg" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_an_interrupted_run_keeps_what_it_measured(tmp_path, number):
    replies = [stream() for _ in range(4)]  # One is for the trial request.
    stuck = asyncio.Event()

    async def handler(request):
        if replies:
            return replies.pop()
        stuck.set()
        return await asyncio.Future()

    results = tmp_path / "r.json"
    options = ["--model", "m", "--concurrency", 1, "--warmup", 0, "--json", results]
    async with serving(handler) as url, benchmarking(url, *options) as process:
        await stuck.wait()
        process.send_signal(number)
        out, err = await process.communicate()
    assert process.returncode == 130
    assert b"interrupted after" in out
    assert b"Traceback" not in err
    (step,) = json.loads(results.read_text())["steps"]
    assert (step["succeeded"], step["interrupted"], step["hit_rate"]) == (3, True, 0.64)


async def test_a_step_with_no_success_fails_the_command():
    replies = [stream()]

    async def handler(request):
        return replies.pop() if replies else stream(b"")

    options = ["--model", "m", "--concurrency", 1, "--warmup", 0, "--duration", 0.2]
    async with serving(handler) as url, benchmarking(url, *options) as process:
        _, err = await process.communicate()
    assert process.returncode == 1
    assert b"no successful request" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("no-scheme", "is not a base URL"),
        ("{url} {url}", "same name"),
        ("{with_password}", "cannot hold a password"),
        ("{url} --workload agent", "neither a file nor chat, agents"),
        ("{url} --rate 1 --concurrency 1", "only one of"),
        ("{url} --speed 2", "give a trace"),
        ("{url} --rate 1,nan", "'nan' is not a number above 0"),
        ("{url} --concurrency 1.5", "whole number"),
        ("{url} --concurrency 1e9", "at most 65535"),
        ("{url} --warmup -1", "0 or more"),
        ("{url} --scale 100", "at most 16"),
        ("{url} --workload {file} --scale 2", "cannot resize"),
        ("{url} --workload {file} --working-set 2", "not for files"),
        ("{url} --json {file}/results.json", "cannot write"),
        ("{url} --workload {file} --json {file}", "--workload and --json name the same file"),
        ("{url} --workload {file} --html {file}", "--workload and --html name the same file"),
        ("{url} --json {file}.x --html {file.parent}/./mine.jsonl.x", "--json and --html name"),
    ],
)
def test_bad_arguments_are_refused_by_name(tmp_path, arguments, cause):
    file = tmp_path / "mine.jsonl"
    file.write_text('{"prompt": "hi"}')
    address = f"127.0.0.1:{reserved_port()}"
    values = {
        "url": f"http://{address}",
        "with_password": f"http://a:b@{address}",
        "file": file,
    }
    result = CliRunner().invoke(bench, [word.format(**values) for word in arguments.split()])
    assert result.exit_code == 2
    assert cause in result.output
