"""`warmroute doctor` on real vLLM. An engine is slow to start, so each has several faults."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.tools.doctor.verdict import Verdict
from tests.vllm.full.topologies import ExampleEngine, example_settings
from tests.vllm.harness.engines import Engine, Renderer
from tests.vllm.harness.install import NEWER
from tests.vllm.harness.models import MAMBA, TEXT, VISION, WINDOW
from tests.vllm.harness.process import free_port, running

KEY = "the-engines-key"
LARGER_IMAGES = {"shortest_edge": 262_144, "longest_edge": 16_777_216}
FIGURES = re.compile(r"cold 0 predicted and 0 cached, warm (\d+) predicted and (\d+) cached")


@pytest.fixture
def doctor(tmp_path):
    """A backend is an engine, or its entry in the settings."""

    def run(*backends, renderers=(), **settings):
        settings |= {
            "backends": [getattr(one, "url", one) for one in backends],
            "render": {"urls": [one.url for one in renderers]},
        }
        file = tmp_path / "router.yaml"
        file.write_text(yaml.safe_dump(settings))
        command = [sys.executable, "-m", "router", "doctor", "--json", "--config", file]
        result = subprocess.run(command, capture_output=True, text=True)
        assert not result.stderr
        verdict = Verdict(json.loads(result.stdout)["findings"])
        assert result.returncode == ("failure" in verdict.problems().values())
        return verdict

    return run


def exact_probes(verdict, engine):
    figures = FIGURES.findall(verdict.text("probe", engine))
    return sum(predicted == cached != "0" for predicted, cached in figures)


class Fleet:
    def __init__(self, logs):
        def engine(name, *flags, **options):
            return Engine(VISION, logs / f"doctor-{name}.log", *flags, **options)

        self.sound = engine("sound", "--trust-request-mm-kwargs")
        self.bare = engine(
            "bare",
            *("--api-key", KEY, "--no-enable-prompt-tokens-details"),
            *("--mm-processor-kwargs", json.dumps({"size": LARGER_IMAGES})),
            events={"enable_kv_cache_events": False},
            scale_out=False,
        )
        self.other_hasher = engine(
            "hasher",
            *("--mm-hasher-algorithm", "sha256", "--max-num-batched-tokens", "512"),
            events={"replay_endpoint": None},
            # /server_info lists its packages with uv, and answers 500 without.
            variables={"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
            scale_out=False,
        )
        self.other_template = engine(
            "template",
            *("--chat-template", _template(logs)),
            # With an address and no `*`, vLLM connects instead of binding.
            events={"endpoint": f"tcp://127.0.0.1:{free_port()}"},
        )
        self.renderer = Renderer(VISION, logs / "doctor-render.log")
        self.newer_renderer = Renderer(VISION, logs / "doctor-newer.log", NEWER)


def _template(folder):
    file = folder / "doctor-template.jinja"
    file.write_text("Be brief." + (Path(VISION.source()) / "chat_template.jinja").read_text())
    return str(file)


class TestCombinedEngines:
    @pytest.fixture(scope="class")
    @classmethod
    def fleet(cls, logs):
        fleet = Fleet(logs)
        with running(*vars(fleet).values()):
            yield fleet

    def test_a_sound_engine_passes_with_and_without_a_render_server(self, doctor, fleet):
        for renderers in ([], [fleet.renderer]):
            verdict = doctor(fleet.sound, renderers=renderers)
            assert {one["status"] for one in verdict.findings} == {"ok"}
            assert {"events", "replay", "usage", "media-hashes"} <= verdict.passed(fleet.sound)
            assert "tensors" in verdict.passed([*renderers, fleet.sound][0])
            assert exact_probes(verdict, fleet.sound) == 2

    def test_a_render_server_is_no_backend_and_a_closed_port_no_server(self, doctor, fleet):
        assert "--render" in doctor(fleet.renderer).text("reach")
        assert doctor(f"http://127.0.0.1:{free_port()}").problems() == {"reach": "failure"}

    @pytest.mark.parametrize("key", [None, "wrong"])
    def test_a_missing_or_wrong_key(self, doctor, fleet, key):
        assert doctor(fleet.bare, backend_api_key=key).problems()["key"] == "failure"

    def test_an_engine_with_none_of_the_flags_is_given_all_three(self, doctor, fleet):
        verdict = doctor(fleet.bare, backend_api_key=KEY)
        assert verdict.problems() == dict.fromkeys(("render", "events", "usage"), "warning")
        assert "--enable-scale-out" in verdict.text("render")
        assert "--kv-events-config" in verdict.text("events")
        assert "--enable-prompt-tokens-details" in verdict.text("usage")

    def test_other_processor_settings_show_in_the_prompts_length(self, doctor, fleet):
        verdict = doctor(fleet.bare, renderers=[fleet.renderer], backend_api_key=KEY)
        assert verdict.problems()["tokens"] == "failure"
        assert "Give both the same --mm-processor-kwargs." in verdict.text("tokens")

    def test_another_hasher_shows_in_events_alone(self, doctor, fleet):
        verdict = doctor(fleet.other_hasher, renderers=[fleet.renderer])
        expected = {"replay": "warning", "media-hashes": "failure", "probe": "failure"}
        assert verdict.problems() == expected
        assert "--mm-hasher-algorithm" in verdict.text("media-hashes")
        assert exact_probes(verdict, fleet.other_hasher) == 1  # the text

    def test_another_template_and_an_endpoint_that_does_not_bind(self, doctor, fleet):
        odd = fleet.other_template
        verdict = doctor(fleet.sound, odd, renderers=[fleet.renderer])
        assert verdict.problems(fleet.sound) == {}
        assert {"tokens": "failure", "events": "failure"}.items() <= verdict.problems(odd).items()
        assert "--chat-template" in verdict.text("tokens", odd)
        assert '"endpoint": "tcp://*:PORT"' in verdict.text("events", odd)

    def test_a_renderer_of_another_version_has_the_tokens_but_not_the_hashes(self, doctor, fleet):
        verdict = doctor(fleet.sound, renderers=[fleet.newer_renderer])
        assert verdict.problems(fleet.newer_renderer) == {"version": "failure"}
        assert verdict.problems(fleet.sound) == {"version": "warning", "media-hashes": "failure"}
        assert "Run it on vLLM 0.32.0" in verdict.text("version")

    def test_processor_settings_need_trust(self, doctor, fleet):
        models = {VISION.name: {"mm_processor_kwargs": {"max_pixels": 100_000}}}
        assert doctor(fleet.sound, models=models).problems() == {}
        verdict = doctor(fleet.sound, renderers=[fleet.renderer], models=models)
        assert verdict.problems() == verdict.problems(fleet.renderer) == {"trust": "failure"}

    def test_a_budget_that_the_engine_does_not_have(self, doctor, fleet):
        backend = {"url": fleet.other_hasher.url, "max_num_batched_tokens": 2048}
        verdict = doctor(backend, models={VISION.name: {"prefix_lm": True}})
        assert verdict.problems()["budget"] == "failure"
        assert "has steps of 512 tokens" in verdict.text("budget")

    @pytest.mark.parametrize(
        ("roles", "flag"),
        [
            (("encode", "combined"), "--ec-transfer-config"),
            (("prefill", "decode"), "--kv-transfer"),
        ],
    )
    def test_a_role_without_its_connector(self, doctor, fleet, roles, flag):
        pairs = zip((fleet.sound, fleet.other_hasher), roles, strict=True)
        verdict = doctor(*({"url": engine.url, "role": role} for engine, role in pairs))
        assert verdict.problems(fleet.sound)["role"] == "failure"
        assert flag in verdict.text("role", fleet.sound)


def test_the_e_p_d_example_passes(doctor, logs, tmp_path):
    engines = [
        ExampleEngine(role, logs / f"doctor-{role}.log", None if role == "decode" else tmp_path)
        for role in ("encode", "prefill", "decode")
    ]
    backends = example_settings("e-p-d", engines)["backends"]
    with running(*engines):
        verdict = doctor(*backends)
        encoder_as_backend = doctor(engines[0])
    assert verdict.problems() == {}
    assert all("role" in verdict.passed(engine) for engine in engines)
    assert encoder_as_backend.problems()["cache"] == "failure"


def test_hybrid_models_and_data_parallel_ranks_pass(doctor, logs):
    engines = [Engine(model, logs / f"doctor-{model.name}.log") for model in (WINDOW, MAMBA)]
    ranks = ("--data-parallel-size", "2", "--api-server-count", "1")
    engines.append(Engine(TEXT, logs / "doctor-ranks.log", *ranks))
    with running(*engines):
        verdict = doctor(*engines)
    assert verdict.problems() == {}
    assert [exact_probes(verdict, engine) for engine in engines] == [1, 1, 2]


def test_an_embedding_engine_passes_without_a_probe(doctor, logs):
    engine = Engine(TEXT, logs / "doctor-embed.log", "--runner", "pooling", "--convert", "embed")
    with running(engine):
        verdict = doctor(engine)
    assert verdict.problems() == {}
    assert "routed by load" in verdict.text("probe")
