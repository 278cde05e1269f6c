"""Predictions with a CPU tier on real engines, and what the doctor says of their pulls."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cache.tier_replay import assert_catches_up, assert_exact
from tests.deploy.chart import render
from tests.deploy.test_chart import flags_of
from tests.vllm.checks import whole_blocks
from tests.vllm.full.test_doctor import doctor  # noqa: F401 (a fixture)
from tests.vllm.harness.engines import Engine, TieredEngine
from tests.vllm.harness.models import TEXT
from tests.vllm.harness.process import fetch, running, wait_until
from tests.vllm.prompts import COMPLETIONS
from tests.vllm.tier_history import history, tiered_pair

# Six prompts of nine blocks are more than the GPU holds, and less than the tier does.
SMALL = ("--num-gpu-blocks-override", "40", "--max-model-len", "1024")
TIER_BYTES, PROMPTS, WORDS = 2 << 20, 6, 300


@pytest.mark.parametrize("setup", ["text", "window"])
def test_the_index_follows_loads_pulls_and_resets(setup, logs):
    with running(*(engines := tiered_pair(setup, logs))):
        records = history(engines, seed=0)
    assert_exact(records)
    assert_catches_up(records, 20)


@pytest.fixture(scope="module")
def pair(logs):
    """The second replays only its last batch."""
    engines = [
        TieredEngine(TEXT, logs / f"tiers-{name}.log", *SMALL, tier_bytes=TIER_BYTES, events=events)
        for name, events in (("a", {}), ("b", {"buffer_steps": 1}))
    ]
    with running(*engines):
        yield engines


def offloaded_tokens(router, answer):
    return router.explain(COMPLETIONS, answer.sent)["backends"][0]["offloaded_tokens"]


def loaded_tokens(engine):
    return engine.metric("vllm:prompt_tokens_cached_by_source_total", source="host")


def test_hits_in_the_tier_are_exact_through_resets_and_for_a_new_router(
    pair, start_router, connect, prompts
):
    engine, texts = pair[0], [prompts.words(WORDS) for _ in range(PROMPTS)]
    engine.reset_tier_too()
    router = start_router(engine)

    def go_round(router, part=slice(None)):
        client = connect(router)
        return [client.ask(COMPLETIONS, text, max_tokens=8).exact() for text in texts[part]]

    def after(reset):
        """The first hit that it then expects of the tier, and the other prompts' hits."""
        reset()
        wait_until(lambda: offloaded_tokens(router, cold[-1]) == whole, "the reset's event")
        first = connect(router).ask(COMPLETIONS, texts[0], max_tokens=8)
        router.wait_idle()
        assert (first.basis, first.predicted) == ("estimated", whole)
        return first.cached, {one.cached for one in go_round(router, slice(1, None))}

    cold = go_round(router)
    whole, before = whole_blocks(cold[0].prompt_tokens), loaded_tokens(engine)
    assert {one.cached for one in cold} == {0}
    assert {one.cached for one in go_round(router)} == {whole}
    assert loaded_tokens(engine) - before > (PROMPTS - 1) * whole
    assert {one.cached for one in go_round(start_router(engine))} == {whole}
    assert after(engine.reset_prefix_cache) == (whole, {whole})
    assert after(engine.reset_tier_too) == (0, {0})
    assert {one.cached for one in go_round(start_router(engine))} == {whole}


def test_a_router_without_the_history_learns_the_tier_and_calls_no_guess_exact(
    pair, start_router, connect, prompts
):
    engine, texts = pair[1], [prompts.words(WORDS) for _ in range(PROMPTS)]
    for text in texts:
        connect(engine).ask(COMPLETIONS, text)
    client = connect(start_router(engine))

    def go_round(texts):
        return [client.ask(COMPLETIONS, text, max_tokens=8) for text in texts]

    first, second = go_round(texts), go_round(texts)
    assert all(one.cached and one.basis != "exact" for one in first)
    assert [one.predicted for one in second] == [one.cached for one in first]
    new = [prompts.words(WORDS) for _ in range(4 * PROMPTS)]
    go_round(new)
    assert all(one.exact().cached for one in go_round(new[-PROMPTS:]))


def entry(engine, kv_source=None):
    return {"url": engine.url, "kv_source": kv_source or engine.kv_source}


def test_what_is_called_exact_is_right_while_requests_overlap(
    pair, start_router, connect, prompts, tmp_path
):
    (config := tmp_path / "router.yaml").write_text(json.dumps({"backends": [*map(entry, pair)]}))
    router = start_router(known=pair, WARMROUTE_CONFIG=str(config))
    wait_until(lambda: router.metric("warmroute_pull_sources") == 2, "both probes", 120)
    texts = [prompts.words(WORDS) for _ in range(PROMPTS + 2)]
    asked = [
        prompts.rng.choice(texts) + prompts.words(prompts.rng.randrange(60)) for _ in range(150)
    ]
    client = connect(router)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda text: client.ask(COMPLETIONS, text, max_tokens=8), asked))
    router.wait_idle()
    checked = router.metric("warmroute_predictions_checked_total", basis="exact")
    assert checked == router.metric("warmroute_predictions_matched_total", basis="exact") > 0
    assert not router.metric("warmroute_prediction_mismatches_total", cause="phantom")


def test_the_charts_engine_is_a_source_and_takes_its_tier_over_after_a_crash(pair, logs, prompts):
    tier = {"enabled": True, "reservedGiBPerGpu": 0}
    pool = {"resources": {"limits": {"memory": "1Gi"}}}
    release = render(vllm={"model": "m", "cpuTier": tier}, engines={"main": pool})
    variables = release.variables("engine-main")
    del variables["HOME"]
    source = TieredEngine(TEXT, logs / "tiers-chart.log", *SMALL, variables=variables)
    # Only the copy that needs CUDA differs, and what two engines on one host cannot share.
    config = flags_of(release.container("engine-main")["args"])["--kv-transfer-config"]
    config["engine_id"] = source._id + config["engine_id"]
    extra = config["kv_connector_extra_config"]
    extra |= {"spec_module_path": "host_tiering", "spec_name": "HostTieringSpec"}
    extra["secondary_tiers"][0]["port"] = int(source.kv_source.rpartition(":")[2])
    source._command += ["--kv-transfer-config", json.dumps(config)]
    body = {"prompt": prompts.words(WORDS), "max_tokens": 8}
    with running(source):
        Engine.kill(source)
        source.start()
        source.wait_ready()
        files = Path("/dev/shm").glob(f"vllm_offload_{source._id}*")
        assert [file.stat().st_size for file in files] == [1 << 30]
        fetch(source.url + COMPLETIONS, body).json()
        pulled = fetch(
            pair[1].url + COMPLETIONS, body | {"kv_transfer_params": source.pull_params()}
        )
    assert pulled.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == whole_blocks(WORDS)


def test_the_doctor_proves_pulls_and_names_each_fault(pair, doctor, logs):  # noqa: F811
    a, b = pair
    verdict = doctor(entry(a), entry(b))
    assert not verdict.problems()
    assert all({"tier", "pull"} <= verdict.passed(one) for one in pair)
    assert "has a p2p tier that the router does not use" in doctor(a, b).text("pull", a)

    seed = {"PYTHONHASHSEED": "1"}
    odd = TieredEngine(TEXT, logs / "tiers-odd.log", *SMALL, variables=seed, pulls=False)
    with running(odd):
        assert "nothing listens there" in doctor(entry(a), entry(odd)).text("pull", odd)
        # Its hashes are compared before any pull, so another's port will do.
        assert "PYTHONHASHSEED" in doctor(entry(a), entry(odd, b.kv_source)).text("pull", odd)

    # Last, since the two may never pull from each other again.
    misspelt = entry(a, a.kv_source.replace("127.0.0.1", "localhost"))
    verdict = doctor(misspelt, entry(b))
    assert verdict.problems(b) == {"pull": "failure"}
    assert "kv_source exactly" in verdict.text("pull", b)
