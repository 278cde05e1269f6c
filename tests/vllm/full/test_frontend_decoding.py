"""The router fetches and decodes images, and Qwen3-VL answers as if it had done so itself."""

import itertools

import pytest
from PIL import Image

from tests.vllm.checks import whole_blocks
from tests.vllm.full.imagery import Tap, data_url, image_host, painting, question, saved, score
from tests.vllm.full.topologies import OWN_ADDRESS, configured_router, wait_for_engines
from tests.vllm.harness.process import fetch, wait_until
from tests.vllm.prompts import CHAT


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


KINDS = {
    "png": lambda rng: saved(painting(rng)),
    "jpeg": lambda rng: saved(painting(rng), "JPEG"),
    "cmyk-jpeg": lambda rng: saved(painting(rng, "CMYK"), "JPEG"),
    "webp": lambda rng: saved(painting(rng), "WEBP"),
    "moving-gif": lambda rng: saved(
        painting(rng), "GIF", save_all=True, append_images=[painting(rng)]
    ),
    "transparent-gif": lambda rng: saved(painting(rng).quantize(4), "GIF", transparency=1),
    "alpha": lambda rng: saved(painting(rng, "RGBA")),
    "alpha-webp": lambda rng: saved(painting(rng, "RGBA"), "WEBP"),
    "grey": lambda rng: saved(painting(rng, "L")),
    "grey-alpha": lambda rng: saved(painting(rng, "LA")),
    "turned-jpeg": lambda rng: saved(painting(rng), "JPEG", exif=turned(6)),
    "mirrored-png": lambda rng: saved(painting(rng), exif=turned(2)),
}


@pytest.fixture(scope="module")
def engine(plain_vision):
    return plain_vision


@pytest.fixture(scope="module")
def host():
    with image_host() as host:
        yield host


@pytest.fixture(scope="module", params=["url", "inline"])
def pixels(request):
    """How an engine gets an image that it lacks."""
    return request.param


def settings(engine, pixels):
    pulled = {"media_url": OWN_ADDRESS} if pixels == "url" else {}
    return {"backends": [{"url": engine.url}], "frontend_decoding": True, **pulled}


@pytest.fixture(scope="module")
def router(tmp_path_factory, engine, pixels):
    with configured_router(tmp_path_factory.mktemp(pixels), settings(engine, pixels)) as router:
        yield router


@pytest.mark.parametrize("kind", KINDS)
def test_answers_equal_the_plain_paths(router, engine, host, pixels, prompts, kind):
    text, tap = prompts.words(20), Tap(engine)
    by_url = question([host.publish(KINDS[kind](prompts.rng))], text)
    as_data = question([data_url(KINDS[kind](prompts.rng))], text)

    routed = [score(router, body).exact() for body in (by_url, as_data)]
    plain = [score(engine, body) for body in (by_url, as_data)]

    assert tap.forms() == [[pixels], [pixels], ["plain"], ["plain"]]
    assert [answer.cached for answer in routed + plain] == [0] * 4
    assert routed[0].agrees_with(plain[0])
    assert routed[1].agrees_with(plain[1])
    assert not routed[0].agrees_with(plain[1])


def test_the_comparison_notices_a_lost_rotation_or_alpha(engine, prompts):
    square, glass = painting(prompts.rng, size=(256, 256)), painting(prompts.rng, "RGBA")

    def answer(file):
        return score(engine, question([data_url(file)], "What is it?"))

    assert not answer(saved(square, exif=turned(6))).agrees_with(answer(saved(square)))
    assert not answer(saved(glass)).agrees_with(answer(saved(glass.convert("RGB"))))


def test_pixels_move_once(router, engine, host, pixels, prompts):
    urls = [host.publish(saved(painting(prompts.rng))) for _ in range(4)]
    body = question(urls, prompts.words(40))
    served, rendered = Tap(engine), Tap(engine, f"{CHAT}/render")

    cold, repeat = score(router, body).exact(), score(router, body, stream=True).exact()
    reordered = score(router, question(urls[::-1], prompts.words(40))).exact()

    assert [host.fetches[url] for url in urls] == [1] * 4
    assert served.forms() == rendered.forms() == [[pixels] * 4, ["uuid"] * 4, ["uuid"] * 4]
    assert (cold.cached, repeat.cached) == (0, whole_blocks(cold.prompt_tokens))
    assert repeat.agrees_with(cold)
    assert not reordered.agrees_with(cold)


def test_an_image_is_known_by_its_pixels(router, engine, host, pixels, prompts):
    known, text, tap = painting(prompts.rng), prompts.words(40), Tap(engine)
    first = score(router, question([host.publish(saved(known))], text))
    urls = [data_url(saved(known, "WEBP", lossless=True)), data_url(saved(painting(prompts.rng)))]

    second = score(router, question(urls, text)).exact()

    assert tap.forms() == [[pixels], ["uuid", pixels]]
    # Four tokens of template and the first image's 80.
    assert (first.cached, second.cached) == (0, 64)
    assert second.agrees_with(score(engine, question(urls, text)))


@pytest.mark.parametrize("stream", [False, True])
def test_an_image_that_the_engine_lost_is_sent_again(router, engine, host, pixels, prompts, stream):
    url = host.publish(saved(painting(prompts.rng)))
    body = question([url], prompts.words(40))
    first = score(router, body)
    engine.command("/reset_mm_cache")
    tap = Tap(engine)

    answers = [score(router, body, stream).exact() for _ in range(2)]

    assert tap.forms() == [["uuid"], [pixels], ["uuid"]]
    assert all(answer.agrees_with(first) for answer in answers)
    assert host.fetches[url] == 1


def test_an_engine_that_cannot_pull_gets_its_pixels_inline(tmp_path, engine, prompts):
    """The engine's own port stands for any server that is not this replica."""
    misled = settings(engine, "url") | {"media_url": engine.url}
    bodies = [question([data_url(saved(painting(prompts.rng)))], "What?") for _ in range(2)]
    with configured_router(tmp_path, misled) as router:
        answers = [score(router, body, stream=True) for body in bodies]

    assert router.log.read_text().count("Check --media-url") == 1
    for answer, body in zip(answers, bodies, strict=True):
        assert answer.agrees_with(score(engine, body))


def test_no_spelling_has_the_engine_fetch_a_refused_url(tmp_path, engine, host, prompts):
    url = host.publish(saved(painting(prompts.rng)))
    kinds = [{}, *({"type": kind} for kind in ("image_url", "input_image", "image", "text", "x"))]
    extras = [{}, {"uuid": "u"}, {"uuid": None}, {"text": "a"}, {"uuid": "u", "source": {}}]
    parts = [
        {**kind, **extra, "image_url": source}
        for kind, extra, source in itertools.product(kinds, extras, (url, {"url": url}))
    ]
    bodies = [
        question([], "") | {"messages": [{"role": "user", "content": [part], **stray}]}
        for part, stray in itertools.product(parts, ({}, {"video_url": None}))
    ]
    with configured_router(tmp_path, settings(engine, "url") | {"allow_media_hosts": []}) as router:
        for body in bodies:
            fetch(router.url + CHAT, body | {"max_tokens": 1})
            assert host.fetches[url] == 0, body

    score(engine, question([url], "The engine itself would fetch it."))
    assert host.fetches[url] == 1


def test_a_restarted_engine_gets_its_images_again(tmp_path, engine, host, prompts):
    urls = [host.publish(saved(painting(prompts.rng))) for _ in range(2)]
    with configured_router(tmp_path, settings(engine, "url")) as router:
        before = [score(router, question([url], "What is it?")) for url in urls]
        engine.kill()
        wait_until(lambda: not router.backends()[0]["healthy"], "the router to miss the engine")
        engine.start()
        engine.wait_ready()
        wait_for_engines(router, settings(engine, "url"))
        served = Tap(engine)

        for url, expected, stream in zip(urls, before, (False, True), strict=True):
            assert score(router, question([url], "What is it?"), stream).agrees_with(expected)
            assert served.forms()[-1] == ["url"]
            # A new prompt needs a render, whose cache was lost too.
            assert score(router, question([url], prompts.words(40))).exact().cached == 64

    assert [host.fetches[url] for url in urls] == [1, 1]
