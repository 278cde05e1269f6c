import asyncio
import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

from router.cli.analyze import analyze
from tests.support.prompts import chat, words
from tests.support.replies import answer

STAMPED = [chat(f"time {number:04} {words(398, 'secret')}") for number in range(5)]


def trace_line(at_s, *ids):
    lengths = {"input_length": 512 * len(ids) + 1, "output_length": 1}
    return {"timestamp": 1000 * at_s, **lengths, "hash_ids": [*ids, -at_s - 1]}


@pytest.fixture
def run(tmp_path):
    def run(lines, *options):
        """The result, and the JSON if there is any."""
        file, out = tmp_path / "in.jsonl", tmp_path / "out.json"
        file.write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines))
        result = CliRunner().invoke(analyze, [str(file), "--json", str(out), *map(str, options)])
        return result, json.loads(out.read_text()) if result.exit_code == 0 else None

    return run


def causes(report):
    return {one["cause"]: one["tokens"] for one in report["causes"] if one["tokens"]}


@pytest.mark.parametrize("order", [1, -1])
def test_a_trace_is_replayed_by_its_timestamps(run, order):
    lines = [trace_line(0, 1, 2), trace_line(1, 3, 4), trace_line(2, 3, 4), trace_line(90, 1, 2)]
    result, report = run(lines[::order], "--cache-tokens", 512, "--replicas", 2)

    assert causes(report) == {"new": 2052, "evicted": 1024}
    assert report["evicted_ago"]["10m"] == 1024
    curve = {one["tokens"]: one["hit_rate"] for one in report["hit_rate_by_cache_size"]}
    assert [curve[size] for size in (512, 1024, 2048)] == pytest.approx([1 / 8, 1 / 4, 1 / 2], 0.01)
    assert "Store the KV cache in fp8: +25.0 points" in result.output


def test_evictions_that_no_near_size_cures_get_the_size_that_would(run):
    lines = [trace_line(at_s, at_s % 50) for at_s in range(150)]
    _, report = run(lines, "--cache-tokens", 1024)
    (advice,) = report["advice"]
    size = int(advice["title"].split()[-2].replace(",", ""))
    assert 50 * 512 <= size < 60 * 512
    assert advice["hit_rate_gain"] == pytest.approx(0.6, abs=0.01)


def test_requests_get_the_field_and_none_of_their_text(run, tmp_path):
    batch = [{"url": "/v1/chat/completions", "body": body} for body in STAMPED]
    result, report = run(batch, "--html", tmp_path / "out.html")
    (advice,) = report["advice"]
    assert advice["change"] == "messages[0] (user)"
    assert advice["hit_rate_gain"] == pytest.approx(0.8, abs=0.02)
    assert "messages[0] (user)" in result.output
    assert "secret" not in result.output + (tmp_path / "out.html").read_text()


def test_a_files_text_is_never_a_command_or_markup(run, tmp_path):
    model = "\x1b[2J</script>[bold]"
    bodies = [body | {"model": model} for body in STAMPED]
    result, _ = run(bodies, "--html", tmp_path / "out.html")
    assert "?[2J</script>[bold]" in result.output
    assert (tmp_path / "out.html").read_text().count("</script>") == 2


@pytest.mark.parametrize("route", ["render", "tokenize"])
async def test_a_render_server_counts_the_tokens(run, start_backend, route):
    backend = await start_backend()
    backend.layout_routes = {route}
    backend.script(route, answer(400, {"error": {"message": "cannot read: secret"}}))
    bodies = [body | {"model": "other name"} for body in STAMPED]
    _, report = await asyncio.to_thread(run, bodies, "--render", backend.url)
    assert causes(report) == {"new": 400 + 3 * 16, "prompt_changed": 3 * 384}
    assert report["notes"][0].startswith("1 requests were not rendered")
    assert "secret" not in json.dumps(report)
    assert backend.count() == 0


async def test_a_render_server_that_is_of_no_use_is_named(run, start_backend):
    backend = await start_backend(api_key="key")

    async def complaint(*options):
        result, _ = await asyncio.to_thread(run, STAMPED, "--render", backend.url, *options)
        assert result.exit_code == 1
        return result.output

    assert "--api-key" in await complaint()
    backend.layout_routes = set()
    assert "renders nothing" in await complaint("--api-key", "key")
    await backend.stop()
    assert f"cannot use {backend.url}" in await complaint()


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ([], "holds no requests"),
        ([trace_line(0, 1), "{"], "line 2: each line must be one JSON object"),
        ([STAMPED[0], trace_line(0, 1)], "line 2: a request needs `messages`"),
        ([chat(model=1)], "line 1: `model` must be a string"),
    ],
)
def test_a_bad_file_is_named_with_its_line(run, lines, complaint):
    result, _ = run(lines)
    assert result.exit_code == 1
    assert complaint in result.output


def test_it_does_not_write_over_its_file(run, tmp_path):
    result, _ = run(STAMPED, "--html", tmp_path / "in.jsonl")
    assert "FILE and --html name the same file" in result.output


def test_a_terminal_gets_a_progress_bar_even_for_a_pipe():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "router", "analyze", "/dev/stdin"]
    line, environment = json.dumps(trace_line(0, 1)).encode(), os.environ | {"TERM": "xterm"}
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": theirs}
    shown = b""
    process = subprocess.Popen(command, env=environment, **streams)
    with process, os.fdopen(ours, "rb", 0) as terminal:
        os.close(theirs)
        process.stdin.write(line)
        process.stdin.close()
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while piece := terminal.read(1 << 16):
                shown += piece
    assert process.returncode == 0
    assert b"Replaying" in shown
