"""OpenTelemetry spans. Imported only when an endpoint is set, as it needs the `otel` extra."""

import time
from collections.abc import Mapping, MutableMapping
from typing import cast

from opentelemetry import trace as otel
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.routing.stats import Trace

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
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(url)))
        self._tracer = self._provider.get_tracer("warmroute")
        self._propagator = TraceContextTextMapPropagator()

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()

    def begin(self, trace: Trace, headers: Mapping[str, str]) -> None:
        attributes = {"http.route": trace.route, "warmroute.request_id": trace.id}
        parent = self._propagator.extract(headers)
        trace.span = self._tracer.start_span(trace.route, parent, otel.SpanKind.SERVER, attributes)

    def pass_on(self, trace: Trace, headers: MutableMapping[str, str]) -> None:
        self._propagator.inject(headers, otel.set_span_in_context(cast(otel.Span, trace.span)))

    def finish(self, trace: Trace) -> None:
        span, trace.span = cast(otel.Span, trace.span), None
        if span.is_recording():
            self._add_children(trace, span)
            if status := trace.status:
                span.set_attribute("http.response.status_code", status)
            if (status or 0) >= 500:
                span.set_status(otel.StatusCode.ERROR)
        span.end()

    def _add_children(self, trace: Trace, parent: otel.Span) -> None:
        context, epoch_ns = otel.set_span_in_context(parent), time.time_ns() - time.monotonic_ns()
        steps = [("backend", one.started_at, one.ended_at, one.fields()) for one in trace.decisions]
        for first in trace.decisions[:1]:
            steps.insert(
                0, ("layout", trace.received_at, trace.laid_out_at, {"source": first.layout})
            )
        for name, start_s, end_s, fields in steps:
            attributes = {f"warmroute.{key}": one for key, one in fields.items() if one is not None}
            start_ns, end_ns = (epoch_ns + int(at * 1e9) for at in (start_s, end_s))
            span = self._tracer.start_span(
                name, context, attributes=attributes, start_time=start_ns
            )
            span.end(end_ns)


def _exporter(url: str) -> SpanExporter:
    """In protobuf, which every collector takes, unless xds-protos has overwritten its messages."""
    try:
        import opentelemetry.exporter.otlp.proto.http.trace_exporter as in_protobuf
    except (ImportError, TypeError):  # the latter for a mix of both packages' files
        import opentelemetry.exporter.otlp.json.http.trace_exporter as in_json

        return in_json.OTLPSpanExporter(url, timeout=_EXPORT_TIMEOUT_S)
    return in_protobuf.OTLPSpanExporter(url, timeout=_EXPORT_TIMEOUT_S)
