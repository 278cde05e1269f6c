"""The three topologies of examples/, against one engine that does it all."""

import shutil
from contextlib import ExitStack

import pytest

from tests.vllm.checks import wait_for_credit, whole_blocks
from tests.vllm.full.imagery import Tap, data_url, painting, question, saved, score
from tests.vllm.full.topologies import ExampleEngine, configured_router, example_settings
from tests.vllm.harness.models import VISION
from tests.vllm.harness.process import running
from tests.vllm.prompts import APIS, CHAT, IMAGE_APIS

either_path = pytest.mark.parametrize("decoding", [True, False], ids=["decoded", "plain"])


class Fleet:
    def __init__(self, logs, embeddings, reference):
        self.embeddings = embeddings
        self.reference = reference
        self.encoder = ExampleEngine("encode", logs / "encode.log", embeddings)
        self.pd = ExampleEngine("combined", logs / "combined.log", embeddings)
        # Under P/D nothing is written to the folder, so this one encodes for itself.
        self.prefiller = ExampleEngine("prefill", logs / "prefill.log", embeddings)
        self.decoder = ExampleEngine("decode", logs / "decode.log", embeddings)
        self.with_roles = [self.encoder, self.pd, self.prefiller, self.decoder]

    def stored(self):
        return set(self.embeddings.glob("*/*.safetensors"))


@pytest.fixture(scope="module")
def model():
    return VISION


@pytest.fixture(scope="module")
def embeddings(tmp_path_factory):
    return tmp_path_factory.mktemp("embeddings")


@pytest.fixture(scope="module")
def fleet(logs, embeddings, plain_vision):
    fleet = Fleet(logs, embeddings, plain_vision)
    with running(*fleet.with_roles):
        yield fleet


@pytest.fixture
def start(tmp_path_factory, fleet):
    def start_example(topology, decoding=True, **changes):
        settings = example_settings(topology, fleet.with_roles) | changes
        if not decoding:
            del settings["frontend_decoding"], settings["media_url"]
        return stack.enter_context(configured_router(tmp_path_factory.mktemp(topology), settings))

    with ExitStack() as stack:
        yield start_example


@pytest.fixture
def new_image(prompts):
    return lambda **options: data_url(saved(painting(prompts.rng, **options)))


def stages(router, stage):
    outcomes = ("done", "skipped", "failed")
    counts = {o: router.metric("warmroute_stages_total", stage=stage, outcome=o) for o in outcomes}
    return {outcome: count for outcome, count in counts.items() if count}


class PromptTokens:
    """Where an engine's prompt tokens have come from, by its own count, since the last look."""

    def __init__(self, engine):
        self._engine = engine
        self._seen = self._read()

    def _read(self):
        name = "vllm:prompt_tokens_by_source_total"
        sources = {"computed": "local_compute", "transferred": "external_kv_transfer"}
        return {key: self._engine.metric(name, source=source) for key, source in sources.items()}

    def since(self):
        before, self._seen = self._seen, self._read()
        return {key: now - before[key] for key, now in self._seen.items() if now != before[key]}


@either_path
def test_e_pd_gives_the_combined_engines_answers(start, fleet, new_image, prompts, decoding):
    router, text = start("e-pd", decoding), prompts.words(30)
    bodies = [question([new_image(), new_image(size=(256, 384))], text) for _ in range(2)]
    encoder, pd, stored = Tap(fleet.encoder), Tap(fleet.pd), fleet.stored()

    answers = [score(router, bodies[0]).exact(), score(router, bodies[1], stream=True).exact()]

    assert encoder.forms() == [["url" if decoding else "plain"]] * 4
    assert pd.forms() == [["grid" if decoding else "plain"] * 2] * 2
    assert len(fleet.stored() - stored) == 4
    assert stages(router, "encode") == {"done": 4}
    for answer, body in zip(answers, bodies, strict=True):
        assert answer.agrees_with(score(fleet.reference, body))
    assert not answers[0].agrees_with(answers[1])


@either_path
def test_pd_uses_the_encoders_embedding_and_not_the_image(start, fleet, new_image, decoding):
    """With one image's file swapped for another's, only an engine that reads it is misled."""
    router = start("e-pd", decoding)
    bodies = [question([new_image()], "What is it?") for _ in range(2)]
    answers, files = [], []
    for body in bodies:
        stored = fleet.stored()
        answers.append(score(router, body))
        files += fleet.stored() - stored
    shutil.copyfile(files[1], files[0])
    fleet.pd.reset_prefix_cache()
    fleet.pd.command("/reset_encoder_cache")

    misled = score(router, bodies[0])

    assert misled.agrees_with(answers[1])
    assert not misled.agrees_with(answers[0])


@either_path
def test_a_hit_at_pd_skips_the_encoder(start, fleet, new_image, prompts, decoding):
    router, image = start("e-pd", decoding), new_image()
    body = question([image], prompts.words(60))
    # Its prefix differs, so only the encoder cache can hit.
    elsewhere = question([image], prompts.words(60))
    elsewhere["messages"][0]["content"].reverse()
    cold = score(router, body)
    encoder, pd = Tap(fleet.encoder), Tap(fleet.pd)

    repeat, moved = score(router, body).exact(), score(router, elsewhere).exact()

    assert encoder.forms() == []
    assert pd.forms() == [["grid" if decoding else "plain"]] * 2
    assert stages(router, "encode") == {"done": 1, "skipped": 2}
    assert (repeat.cached, moved.cached) == (whole_blocks(cold.prompt_tokens), 0)
    assert repeat.agrees_with(cold)
    assert moved.agrees_with(score(fleet.reference, elsewhere))


def test_a_hit_at_the_encoder_skips_the_pixels(start, fleet, new_image):
    roles = {fleet.encoder: "encode", fleet.pd: "combined", fleet.prefiller: "combined"}
    backends = [{"url": engine.url, "role": role} for engine, role in roles.items()]
    router = start("e-pd", backends=backends, policy="round-robin")
    body, encoder = question([new_image()], "What is it?"), Tap(fleet.encoder)

    answers = [score(router, body) for _ in range(2)]

    assert {answer.backend for answer in answers} == {fleet.pd.url, fleet.prefiller.url}
    assert encoder.forms() == [["url"], ["uuid"]]
    assert answers[0].agrees_with(answers[1])


@either_path
def test_an_image_is_encoded_once_for_each_processor_setting(start, fleet, new_image, decoding):
    router, image, stored = start("e-p-d", decoding), new_image(size=(512, 512)), fleet.stored()
    sizes = [{"shortest_edge": 16_384, "longest_edge": pixels} for pixels in (65_536, 147_456)]
    bodies = [question([image], "What?", mm_processor_kwargs={"size": size}) for size in sizes]

    answers = [score(router, body) for body in bodies]

    assert len(fleet.stored() - stored) == 2
    assert answers[1].prompt_tokens - answers[0].prompt_tokens == 144 - 64
    assert stages(router, "encode") == stages(router, "prefill") == {"done": 2}
    assert router.metric("warmroute_retries_total") == 0
    for answer, body in zip(answers, bodies, strict=True):
        assert answer.agrees_with(score(fleet.reference, body))


@pytest.mark.parametrize("api", IMAGE_APIS)
def test_e_pd_names_images_alike_on_every_api(start, fleet, connect, prompts, api):
    router, turn, stored = start("e-pd"), [prompts.picture(), prompts.words(30)], fleet.stored()
    folders = set(fleet.embeddings.iterdir())

    answer = connect(router).ask(api, turn).exact()

    assert answer.text == connect(fleet.reference).ask(api, turn).text
    # The connector makes a folder for each name that either engine uses.
    (file,) = fleet.stored() - stored
    assert set(fleet.embeddings.iterdir()) - folders == {file.parent}


def test_p_d_gives_the_combined_engines_answers(start, fleet, new_image, prompts):
    router, text = start("p-d"), prompts.words(100)
    bodies = [question([new_image()], text) for _ in range(2)]
    prefiller, decoder = PromptTokens(fleet.prefiller), PromptTokens(fleet.decoder)

    answers = [score(router, bodies[0]).exact(), score(router, bodies[1], stream=True).exact()]

    tokens = sum(answer.prompt_tokens for answer in answers)
    assert (prefiller.since(), decoder.since()) == ({"computed": tokens}, {"transferred": tokens})
    for answer, body in zip(answers, bodies, strict=True):
        assert answer.backend == fleet.decoder.url
        assert answer.agrees_with(score(fleet.reference, body))
    assert not answers[0].agrees_with(answers[1])


@pytest.mark.parametrize("api", APIS)
def test_p_d_on_every_api(start, fleet, connect, prompts, api):
    router = start("p-d")
    prefiller, decoder = PromptTokens(fleet.prefiller), PromptTokens(fleet.decoder)

    for stream in (False, True):
        text = prompts.words(100)
        answer, expected = (
            connect(server).ask(api, text, stream=stream, max_tokens=12)
            for server in (router, fleet.reference)
        )

        tokens = expected.prompt_tokens
        assert (answer.text, answer.finish) == (expected.text, expected.finish)
        assert (answer.backend, answer.prompt_tokens) == (fleet.decoder.url, tokens)
        assert prefiller.since() == {"computed": tokens}
        assert decoder.since() == {"transferred": tokens}

    assert stages(router, "prefill") == {"done": 2}


@pytest.mark.parametrize("mode", ["always", "auto"])
def test_a_decoder_that_holds_the_prompt_skips_the_prefiller(start, fleet, prompts, mode):
    router, body = start("p-d", render={"mode": mode}), question([], prompts.words(400))
    cold = score(router, body)
    held = whole_blocks(cold.prompt_tokens)
    wait_for_credit(router, CHAT, body, {fleet.prefiller.url: held, fleet.decoder.url: held})
    prefiller = Tap(fleet.prefiller)

    def after(words):
        turns = [("assistant", "I see."), ("user", prompts.words(words))]
        added = [{"role": role, "content": text} for role, text in turns]
        return body | {"messages": body["messages"] + added}

    for asked, prefills in ((body, 0), (after(20), 0), (after(400), 1)):
        answer = score(router, asked)
        assert len(prefiller.bodies()) == prefills
        assert (answer.backend, answer.cached) == (fleet.decoder.url, held)
        assert answer.agrees_with(score(fleet.reference, asked))

    assert stages(router, "prefill") == {"done": 2, "skipped": 2}


@either_path
@pytest.mark.parametrize("mode", ["always", "auto"])
def test_e_p_d_runs_through_three_engines(start, fleet, new_image, prompts, decoding, mode):
    router = start("e-p-d", decoding, render={"mode": mode})
    taps = [Tap(engine) for engine in (fleet.encoder, fleet.prefiller, fleet.decoder)]
    prefiller, decoder = PromptTokens(fleet.prefiller), PromptTokens(fleet.decoder)
    first, later = ("url", "grid") if decoding else ("plain", "plain")

    for stream in (False, True):
        body = question([new_image(), new_image(size=(256, 384))], prompts.words(30))
        answer = score(router, body, stream)

        assert [tap.forms() for tap in taps] == [[[first]] * 2, [[later] * 2], [[later] * 2]]
        assert prefiller.since() == {"computed": answer.prompt_tokens}
        assert decoder.since() == {"transferred": answer.prompt_tokens}
        assert answer.agrees_with(score(fleet.reference, body))

    assert score(router, body).agrees_with(answer)
    assert stages(router, "encode")["done"] == 4


def test_the_rest_take_over_from_killed_stages(start, fleet, new_image, prompts):
    """Last, since the engines stay dead."""
    e_pd, e_p_d = start("e-pd"), start("e-p-d")

    def check(router, answering):
        for stream in (False, True):
            body = question([new_image()], prompts.words(30))
            answer = score(router, body, stream)
            assert answer.backend == answering.url
            assert answer.agrees_with(score(fleet.reference, body))

    check(e_pd, fleet.pd)
    check(e_p_d, fleet.decoder)
    decoder = PromptTokens(fleet.decoder)

    fleet.encoder.kill()
    check(e_pd, fleet.pd)
    check(e_p_d, fleet.decoder)
    assert decoder.since().keys() == {"transferred"}

    fleet.prefiller.kill()
    check(e_p_d, fleet.decoder)
    assert decoder.since().keys() == {"computed"}
