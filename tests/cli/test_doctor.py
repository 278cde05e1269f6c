import asyncio
import json

import pytest
from click.testing import CliRunner

from router.cli.doctor import doctor
from tests.support.replies import answer
from tests.tools.budget.conftest import no_transformers  # noqa: F401 (used automatically)
from tests.tools.budget.models import GEMMA_4, saved
from tests.tools.doctor.conftest import chat_takes_only_post  # noqa: F401 (used automatically)


async def run(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, doctor, arguments, catch_exceptions=False)


async def test_warnings_leave_the_status_at_zero(start_backend):
    backend = await start_backend(replay=None)
    result = await run("--backend", backend.url)
    assert result.exit_code == 0
    assert f"warning  replay       {backend.url} offers no replay" in result.output
    assert result.output.endswith("0 skipped, 1 warning, 0 failures\n")


async def test_a_failure_gives_status_1_and_json_names_the_cure(start_backend):
    backend = await start_backend()
    backend.caches = False
    result = await run("--backend", backend.url, "--json")
    report = json.loads(result.stdout)
    [failure] = [one for one in report["findings"] if one["status"] == "failure"]
    assert (result.exit_code, report["ok"]) == (1, False)
    assert (failure["check"], failure["subject"]) == ("cache", backend.url)
    assert "--enable-prefix-caching" in failure["cure"]


async def test_what_a_server_says_cannot_steer_the_terminal(start_backend):
    backend = await start_backend()
    backend.always["generate"] = answer(500, {"error": "one\x1b]0;two\x07\nthree"})
    assert "one ]0;two  three" in (await run("--backend", backend.url)).output


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ([], "add --backend"),
        (["--backend", "gpu-1"], "must be a URL"),
        (["--model", " "], "needs a Hugging Face name"),
        (["--model", "m", "--backend", "http://127.0.0.1:1"], "checks no fleet"),
    ],
)
async def test_bad_usage_gives_status_2(arguments, cure):
    result = await run(*arguments)
    assert result.exit_code == 2
    assert cure in result.output


async def test_a_models_floor_is_given_by_modality(tmp_path):
    result = await run("--model", saved(tmp_path, GEMMA_4))
    assert result.exit_code == 0
    assert "image      282 tokens, from the family rule" in result.output
    assert "--max-num-batched-tokens must be at least 2496, for video." in result.output


async def test_a_models_floor_follows_its_processor_settings(tmp_path):
    folder, file = saved(tmp_path, GEMMA_4), tmp_path / "router.yaml"
    settings = {"models": {folder: {"mm_processor_kwargs": {"max_soft_tokens": 1120}}}}
    file.write_text(json.dumps(settings))
    report = json.loads((await run("--model", folder, "--config", str(file), "--json")).stdout)
    assert report["floors"]["image"] == {"tokens": 1122, "source": "family rule"}
    assert (report["prefix_lm"], report["max_num_batched_tokens"]) == (True, 2496)


@pytest.mark.parametrize(
    ("config", "status", "words"),
    [
        ({"model_type": "llama"}, 0, "is not a prefix-LM model"),
        ({"model_type": "molmo2"}, 1, "transformers is missing"),
        ("{", 1, "cannot read the config.json"),
    ],
)
async def test_a_floor_that_is_needed_and_unknown_gives_status_1(tmp_path, config, status, words):
    result = await run("--model", saved(tmp_path, config))
    assert result.exit_code == status
    assert words in result.output


async def test_discovery_alone_names_a_fleet(start_backend, tmp_path, monkeypatch):
    backend, file = await start_backend(), tmp_path / "backends"
    file.write_text(backend.url)
    monkeypatch.setenv("WARMROUTE_DISCOVERY_FILE", str(file))
    result = await run()
    assert result.exit_code == 0
    assert f"probe        {backend.url} text" in result.output
