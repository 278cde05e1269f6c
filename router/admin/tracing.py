"""OpenTelemetry spans. Imported only when an endpoint is set, as it needs the `otel` extra."""

import time
from collections.abc import Mapping, MutableMapping
from typing import cast

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.admin.journal import DECISION_FIELDS, Story

_TRACES_PATH = "/v1/traces"
_EXPORT_TIMEOUT_S = 3


class Spans:
    """One span for a request, with children for its layout and for each backend that it went to."""

    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({SERVICE_NAME: "warmroute"}).merge(
            OTELResourceDetector().detect()
        )
        url = endpoint.removesuffix(_TRACES_PATH) + _TRACES_PATH
        self._provider = TracerProvider(resource=resource)
        exporter = OTLPSpanExporter(url, timeout=_EXPORT_TIMEOUT_S)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("warmroute")
        self._propagator = TraceContextTextMapPropagator()

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()

    def begin(self, story: Story, headers: Mapping[str, str]) -> None:
        attributes = {"http.route": story.route, "warmroute.request_id": story.id}
        parent = self._propagator.extract(headers)
        story.span = self._tracer.start_span(story.route, parent, trace.SpanKind.SERVER, attributes)

    def pass_on(self, story: Story, headers: MutableMapping[str, str]) -> None:
        self._propagator.inject(headers, trace.set_span_in_context(cast(trace.Span, story.span)))

    def finish(self, story: Story, status: int | None) -> None:
        span, story.span = cast(trace.Span, story.span), None
        if span.is_recording():
            self._add_children(story, span)
            if status:
                span.set_attribute("http.response.status_code", status)
            if (status or 0) >= 500:
                span.set_status(trace.StatusCode.ERROR)
        span.end()

    def _add_children(self, story: Story, parent: trace.Span) -> None:
        context, epoch_ns = trace.set_span_in_context(parent), time.time_ns() - time.monotonic_ns()

        def add(
            name: str, start_s: float, end_s: float, fields: Mapping[str, str | int | None]
        ) -> None:
            attributes = {f"warmroute.{key}": one for key, one in fields.items() if one is not None}
            start_ns, end_ns = (epoch_ns + int(at * 1e9) for at in (start_s, end_s))
            self._tracer.start_span(name, context, attributes=attributes, start_time=start_ns).end(
                end_ns
            )

        if story.decisions:
            add(
                "layout",
                story.received_at,
                story.laid_out_at,
                {"source": story.decisions[0].layout},
            )
        for one in story.decisions:
            add(
                "backend",
                one.started_at,
                one.ended_at,
                {name: getattr(one, name) for name in DECISION_FIELDS},
            )
