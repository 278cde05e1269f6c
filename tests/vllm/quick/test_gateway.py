"""The endpoint picker behind a real Envoy. The full suite has more."""

from tests.vllm.checks import exact_traffic
from tests.vllm.prompts import CHAT


def test_predictions_are_exact_and_images_have_ids(engines, start_gateway, connect, prompts):
    router, envoy = start_gateway(*engines, WARMROUTE_FRONTEND_DECODING="true")
    client = connect(envoy)
    exact_traffic(client, prompts, 6)

    turn = [prompts.picture(), prompts.words(10)]
    first, again = (client.ask(CHAT, turn, max_tokens=1).exact() for _ in range(2))
    assert (again.backend, again.text) == (first.backend, first.text)
    assert again.cached > first.cached
    engine = next(one for one in engines if one.url == again.backend)
    assert b'"uuid"' in engine.posts_received()[-1][1]
    router.wait_idle()
