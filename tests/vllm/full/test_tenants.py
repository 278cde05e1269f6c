"""Tenants and keys keep callers apart inside one real engine."""

import itertools
import json
from contextlib import ExitStack

import openai
import pytest

from tests.vllm.checks import whole_blocks
from tests.vllm.full.imagery import data_url, image_host, painting, question, saved
from tests.vllm.full.topologies import configured_router
from tests.vllm.harness.engines import Engine
from tests.vllm.harness.models import VISION
from tests.vllm.harness.process import fetch, running
from tests.vllm.prompts import APIS, CHAT, MESSAGES, RESPONSES, prompt_fields

TENANTS = {
    "a": {"api_key": "a", "cache_group": "team"},
    "mate": {"api_key": "mate", "cache_group": "team"},
    "b": {"api_key": "b"},
}


@pytest.fixture(scope="module")
def engine(logs):
    stores = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    engine = Engine(VISION, logs / "keyed.log", "--api-key", "a", "b", variables=stores, tap=True)
    with running(engine):
        yield engine


@pytest.fixture
def start(stack_of_routers, engine, connect):
    """Starts a router, and gives a function from a key to a client."""

    def start(**settings):
        router = stack_of_routers({"backends": [{"url": engine.url}], **settings})
        return lambda key: connect(router, VISION.name, api_key=key)

    return start


@pytest.fixture
def stack_of_routers(tmp_path_factory):
    with ExitStack() as stack:
        yield lambda settings: stack.enter_context(
            configured_router(tmp_path_factory.mktemp("router"), settings)
        )


@pytest.mark.parametrize("api", APIS)
def test_a_prefix_is_shared_within_a_group_and_no_further(start, prompts, api):
    client, text = start(tenants=TENANTS, backend_api_key="a"), prompts.words(150)

    cold = client("a").ask(api, text).exact()
    whole = whole_blocks(cold.prompt_tokens)

    assert cold.cached == 0
    assert client("b").ask(api, text, cache_salt=None).exact().cached == 0
    assert client("b").ask(api, text).exact().cached == whole
    assert client("mate").ask(api, text, stream=True).exact().cached == whole
    assert client("a").ask(api, text, cache_salt="own").exact().cached == 0
    assert client("b").ask(api, text, cache_salt="own").exact().cached == 0
    replica = start(tenants=TENANTS, backend_api_key="a")
    assert replica("a").ask(api, text, cache_salt="own").exact().cached == whole


@pytest.mark.parametrize(
    "settings", [{"tenants": TENANTS, "backend_api_key": "a"}, {}], ids=["tenants", "keys"]
)
def test_a_stored_response_is_its_makers_alone(start, prompts, settings):
    name = prompts.rng.randbytes(8).hex()
    made = start(**settings)("a").ask(RESPONSES, prompts.words(60), request_id=name)
    replica = start(**settings)
    a, b = replica("a"), replica("b")

    for known_as in (made.id, name):
        with pytest.raises(openai.NotFoundError):
            b.openai.responses.retrieve(known_as)
        with pytest.raises(openai.NotFoundError):
            b.openai.responses.cancel(known_as)
        with pytest.raises(openai.NotFoundError):
            b.ask(RESPONSES, "and then", previous_response_id=known_as)
        b.ask(RESPONSES, "Hello", request_id=known_as)
        assert a.openai.responses.retrieve(known_as).usage.input_tokens == made.prompt_tokens
        second = a.ask(RESPONSES, "and then", previous_response_id=known_as, stream=True)
        assert second.prompt_tokens > made.prompt_tokens
        assert a.openai.responses.retrieve(second.id).output_text == second.text


@pytest.mark.parametrize(
    "settings", [{"tenants": TENANTS, "backend_api_key": "a"}, {}], ids=["tenants", "keys"]
)
def test_a_media_id_is_its_callers_own(stack_of_routers, engine, prompts, settings):
    router = stack_of_routers({"backends": [{"url": engine.url}], **settings})
    small, large = (
        data_url(saved(painting(prompts.rng, size=size))) for size in ((256, 256), (512, 512))
    )

    def prompt_tokens(server, key, picture, uuid):
        """They tell which picture the engine used. None if it has none by that name."""
        body = question([picture], "What is this?", max_tokens=1)
        part = body["messages"][0]["content"][0]
        part |= {"uuid": uuid} if picture else {"uuid": uuid, "image_url": None}
        reply = fetch(server.url + CHAT, body, key)
        if b"Cache miss" in reply.body:
            return None
        assert reply.status == 200, reply.body
        return json.loads(reply.body)["usage"]["prompt_tokens"]

    shared, name = prompts.rng.randbytes(8).hex(), prompts.rng.randbytes(8).hex()
    of_small = prompt_tokens(engine, "a", small, shared)
    assert prompt_tokens(engine, "b", None, shared) == of_small  # the engine alone shares them

    assert prompt_tokens(router, "a", small, name) == of_small
    assert prompt_tokens(router, "b", None, name) is None
    of_large = prompt_tokens(router, "b", large, name)
    assert of_large > of_small
    assert prompt_tokens(router, "a", None, name) == of_small
    assert prompt_tokens(router, "b", None, name) == of_large
    if settings:
        assert prompt_tokens(router, "mate", None, name) == of_small


def test_a_wrong_key_gets_the_engines_own_refusal(start, engine, connect):
    client, refusals = start(), []
    for caller in (client("wrong"), connect(engine, VISION.name, api_key="wrong")):
        with pytest.raises(openai.AuthenticationError) as raised:
            caller.ask(CHAT, "Hello")
        refusals.append(raised.value.response)
    assert refusals[0].content == refusals[1].content
    assert "x-warmroute-cached-tokens" not in refusals[0].headers
    assert fetch(f"{refusals[0].url.copy_with(path='/tokenize')}", {"prompt": "Hi"}).status == 200


@pytest.mark.parametrize(
    "settings", [{"tenants": TENANTS, "backend_api_key": "a"}, {}], ids=["tenants", "keys"]
)
def test_a_refused_caller_reaches_no_engine(stack_of_routers, engine, settings):
    router = stack_of_routers({"backends": [{"url": engine.url}], **settings})
    before = len(engine.posts_received())
    for api, key in itertools.product(APIS, (None, "wrong")):
        reply = fetch(router.url + api, {"model": VISION.name, **prompt_fields(api, [["Hi"]])}, key)
        assert reply.status == 401
        assert "x-warmroute-cached-tokens" not in reply.headers
    assert len(engine.posts_received()) == before
    assert fetch(engine.url + CHAT, {}, "wrong").status == 401
    assert len(engine.posts_received()) == before + 1  # the tap does see what is refused


@pytest.mark.parametrize("api", [MESSAGES, RESPONSES])
def test_an_image_that_the_router_fetched_is_the_one_an_engine_would_fetch(
    start, engine, connect, prompts, api
):
    with image_host() as host:
        url = host.publish(saved(painting(prompts.rng)))
        part, field = {"type": "input_image", "image_url": url, "detail": "auto"}, "input"
        if api == MESSAGES:
            part, field = {"type": "image", "source": {"type": "url", "url": url}}, "messages"
        text = {"type": "text" if api == MESSAGES else "input_text", "text": prompts.words(80)}
        fields = {field: [{"role": "user", "content": [part, text]}]}

        direct = connect(engine, VISION.name, api_key="a").ask(api, **fields)
        routed = start(frontend_decoding=True)("a").ask(api, **fields).exact()

    assert routed.cached == whole_blocks(direct.prompt_tokens)
    assert host.fetches[url] == 2
