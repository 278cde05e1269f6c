"""Bodies whose tokens a router gets wrong if it reads them in any way of its own."""

from tests.vllm.checks import whole_blocks
from tests.vllm.prompts import CHAT, MESSAGES, RESPONSES


def schema(prompts, *names):
    properties = {name: {"type": "string", "description": prompts.words(20)} for name in names}
    return {"type": "object", "properties": properties}


def as_function(parameters):
    return [{"type": "function", "function": {"name": "look_up", "parameters": parameters}}]


def test_a_tool_schema_keeps_its_key_order(client, engines, prompts):
    z_first = schema(prompts, "z", "a")
    a_first = z_first | {"properties": dict(sorted(z_first["properties"].items()))}
    question = prompts.words(60)

    cold = client.ask(CHAT, question, tools=as_function(z_first)).exact()
    posts = [post for engine in engines for post in engine.posts_received()]
    repeat = client.ask(CHAT, question, tools=as_function(z_first)).exact()
    reordered = client.ask(CHAT, question, tools=as_function(a_first)).exact()

    assert (CHAT, cold.sent) in posts
    renders = [b for path, b in posts if path == f"{CHAT}/render" and question.encode() in b]
    assert renders
    assert all(body.index(b'"z"') < body.index(b'"a"') for body in renders)
    assert (repeat.backend, repeat.cached) == (cold.backend, whole_blocks(cold.prompt_tokens))
    assert reordered.cached < repeat.cached, "the order must show in the tokens"


def test_an_agents_second_turn_follows_its_first(client, prompts):
    instructions, question = prompts.words(80), prompts.words(40)
    tools = [{"name": "look_up", "input_schema": schema(prompts, "query")}]

    def ask(*turns, effort="high"):
        billing = f"x-anthropic-billing-header: cch={prompts.rng.randbytes(4).hex()};"
        system = [{"type": "text", "text": text} for text in (billing, instructions)]
        fields = {"system": system, "tools": tools, "output_config": {"effort": effort}}
        return client.ask(MESSAGES, *turns, stream=True, **fields).exact()

    first = ask(question)
    second = ask(question, "I see.", prompts.words(40))

    assert second.backend == first.backend
    assert second.cached >= whole_blocks(first.prompt_tokens) >= 160
    assert ask(question, effort="low").cached == 0, "the effort must show in the tokens"


def test_responses_input_is_credited_as_a_string_and_as_items(client, prompts):
    question = prompts.words(120)

    cold = client.ask(RESPONSES, input=question).exact()
    as_string = client.ask(RESPONSES, input=question).exact()
    as_items = client.ask(RESPONSES, question).exact()

    for repeat in (as_string, as_items):
        assert (repeat.backend, repeat.cached) == (cold.backend, whole_blocks(cold.prompt_tokens))


def test_a_renderer_that_disagrees_with_the_engines_is_reported(
    start_router, connect, engines, stock_template_renderer, prompts
):
    router = start_router(engines[0], render=[stock_template_renderer])
    client = connect(router)
    question = prompts.words(60)
    tools = [{"type": "function", "name": "look_up", "parameters": schema(prompts, "query")}]

    answers = [client.ask(RESPONSES, question, tools=tools, max_tokens=1) for _ in range(12)]

    assert answers[-1].cached == whole_blocks(answers[-1].prompt_tokens)
    assert router.metric("warmroute_prediction_mismatches_total", cause="layout") > 0
    assert router.log.read_text().count("chat template") == 1
