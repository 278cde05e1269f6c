import pytest

from tests.support.prompts import API_PATHS, body_for, words


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("path", API_PATHS)
@pytest.mark.parametrize("kind", ["start_engine", "start_backend"])
async def test_a_repeat_reaches_the_holder_and_its_hit_is_predicted_exactly(
    start_engine, start_backend, start_router, kind, path, streamed
):
    start = start_engine if kind == "start_engine" else start_backend
    router = await start_router(await start(), await start(), mode="always")
    body = body_for(path, words(200), stream=streamed)
    if streamed and "completions" in path:
        body["stream_options"] = {"include_usage": True}

    first, second = await router.post(body, path), await router.post(body, path)

    assert (first.status, first.predicted, first.basis) == (200, 0, "exact")
    assert (second.status, second.backend, second.basis) == (200, first.backend, "exact")
    assert second.predicted >= 192
    assert await router.metric("verified_actual_cached_tokens_total") == second.predicted
    assert await router.metric("predictions_matched_total", basis="exact") == 2
    await router.drained()
