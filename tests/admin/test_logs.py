"""Request ids, log lines, recent decisions and traces."""

import asyncio
import json
import logging
import sys

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from router.admin.logs import set_up_logs
from tests.support.prompts import CHAT, chat, words
from tests.support.replies import answer, generation, reset, stream
from tests.support.waiting import eventually

P = chat(words(400))
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
CONTEXT = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=1"}
ID = "x-warmroute-request-id"
PROTOBUF_EXPORTER = "opentelemetry.exporter.otlp.proto.http.trace_exporter"


@pytest.fixture
def start_logs(monkeypatch, capsys):
    """`start_logs(level, as_json)` gives a function that returns the new lines."""

    def start(level, as_json):
        monkeypatch.setattr(logging.getLogger(), "handlers", [])
        monkeypatch.setattr(logging.getLogger("warmroute"), "level", 0)
        set_up_logs(level, as_json)
        return lambda: capsys.readouterr().err.splitlines()

    yield start
    logging.getLogger("warmroute").setLevel(0)


async def test_a_request_keeps_its_own_id_or_gets_one(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    assert (await router.post(P, headers={"X-Request-Id": "mine-1"})).headers[ID] == "mine-1"
    others = [
        await router.post(P),
        await router.post(b"{"),
        await router.post(P, headers={"X-Request-Id": 'level=error "forged"'}),
    ]
    assert len({reply.headers[ID].rpartition("-")[2] for reply in others} & {"1", "2", "3"}) == 3
    assert "X-Request-Id" not in backend.seen()[1].headers  # it would change the reply's id


async def test_json_logs_have_a_line_a_request_at_debug(start_backend, start_router, start_logs):
    backend = await start_backend()
    router = await start_router(backend, mode="always")
    await router.post(P)
    lines = start_logs("debug", True)
    reply = await router.post(P)
    [line] = map(json.loads, lines())
    assert (
        line.items()
        >= {
            "level": "debug",
            "message": "/v1/chat/completions",
            "request_id": reply.headers[ID],
            "status": 200,
            "backend": backend.url,
            "predicted_tokens": 384,
            "actual_tokens": 384,
        }.items()
    )


async def test_by_default_only_trouble_is_logged(start_backend, start_router, start_logs):
    backend = await start_backend()
    router = await start_router(backend)
    lines = start_logs("info", False)
    await router.post(P)
    await router.post(b"{")
    assert lines() == []
    backend.script("generate", answer(500))
    reply = await router.post(P)
    [line] = lines()
    assert f" INFO /v1/chat/completions request_id={reply.headers[ID]} status=500 " in line


async def test_a_cut_stream_is_logged_with_the_status_that_its_client_got(
    start_backend, start_router, start_logs
):
    backend, cut = await start_backend(), asyncio.Event()
    router = await start_router(backend)
    backend.script("generate", stream(generation(CHAT, "id", "Hi", 1, 0)[1][0], cut, reset))
    lines = start_logs("info", True)
    async with router.open(P | {"stream": True}) as reply:
        cut.set()
        await reply.read()
    [line] = [line for line in map(json.loads, lines()) if line["message"] == CHAT]
    assert (reply.status, line["status"], line["outcome"]) == (200, 200, "cut")


async def test_state_gives_recent_decisions_with_their_reasons(start_backend, start_router):
    a, b = await start_backend(), await start_backend()
    router = await start_router(a, b, mode="always", policy="round-robin")
    for _ in range(3):
        await router.post(P)
    await router.post(P, "/v1/embeddings")
    state = (await router.admin("/state")).json
    assert [decision["reason"] for decision in state["decisions"]] == [
        "by load, with no layout",
        "holds the longest prefix",
        "by load, though another holds 384 tokens",
        "by load, with nothing cached",
    ]
    verified = state["totals"]["verified"]
    assert (verified["prompt_tokens"], verified["actual_cached_tokens"]) == (1200, 384)


async def test_trace_context_is_passed_on_untouched(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, mode="always")
    await router.post(P, headers=CONTEXT)
    for seen in (*backend.seen("render"), *backend.seen()):
        assert {name: seen.headers[name] for name in CONTEXT} == CONTEXT


async def test_spans_join_the_clients_trace(start_backend, start_router, monkeypatch):
    reason = "xds-protos has overwritten opentelemetry-proto, which `make test` mends"
    pytest.importorskip(PROTOBUF_EXPORTER, reason=reason, exc_type=ImportError)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    backend, collector = await start_backend(), await start_backend(events=False)
    collector.always["other"] = answer(200, b"")
    router = await start_router(backend, otlp_endpoint=collector.url)
    await router.post(P, headers=CONTEXT)

    def spans():
        exports = [
            ExportTraceServiceRequest.FromString(one.body) for one in collector.seen("other")
        ]
        scopes = [one.scope_spans[0] for export in exports for one in export.resource_spans]
        return {span.name: span for scope in scopes for span in scope.spans}

    await eventually(lambda: len(spans()), 3)
    request, layout, sent = (
        spans()[name] for name in ("/v1/chat/completions", "layout", "backend")
    )
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, PARENT)
    assert layout.parent_span_id == sent.parent_span_id == request.span_id
    assert backend.url in {attribute.value.string_value for attribute in sent.attributes}
    assert backend.seen()[0].headers["traceparent"] == f"00-{TRACE}-{request.span_id.hex()}-01"
    assert collector.seen("other")[0].path == "/v1/traces"


async def test_spans_survive_the_picker_extra(start_backend, start_router, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setitem(sys.modules, PROTOBUF_EXPORTER, None)
    backend, collector = await start_backend(), await start_backend(events=False)
    collector.always["other"] = answer(200, b"")
    await (await start_router(backend, otlp_endpoint=collector.url)).post(P, headers=CONTEXT)
    await eventually(lambda: collector.seen("other"))
    export = collector.seen("other")[0]
    assert (export.path, export.headers["Content-Type"]) == ("/v1/traces", "application/json")
    assert export.json["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["traceId"] == TRACE
