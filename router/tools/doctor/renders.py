"""Whether the servers render what the router would ask them to."""

from collections.abc import Mapping, Sequence

from router.layout.renderers import with_fields
from router.protocol.apis import APIS, CHAT
from router.tools.doctor.samples import IMAGE, LARGE_IMAGE, Sample, chat
from router.tools.doctor.servers import SEE_ITS_LOG, Answer, Engine, Server

_SCALE_OUT = "Start it with --enable-scale-out, or name a render server with --render."
_TEMPLATE = "If clients use those, start it with --chat-template FILE."
_UPGRADE = "Upgrade it to vLLM 0.32 or later."


async def check_trust(server: Server) -> bool:
    """Whether it takes the `mm_processor_kwargs` that the router adds to requests."""
    body = chat("Hello", mm_processor_kwargs=server.model_settings.mm_processor_kwargs)
    path = (
        CHAT.path
        if isinstance(server, Engine)
        else server.identity.engine.render_request(CHAT, None)[0]
    )
    answer, report = await server.post(path, server.spell(body)), server.visit.report
    if b"trust-request-mm-kwargs" in answer.body:
        problem = "refuses the mm_processor_kwargs of the router's settings"
        report.fail("trust", server.url, problem, "Start it with --trust-request-mm-kwargs.")
        return False
    if answer.status == 200:
        report.ok("trust", server.url, "takes mm_processor_kwargs")
    return True


class Renders:
    """Has servers render one set of samples, and judges their render routes."""

    def __init__(self, samples: Mapping[str, Sample], compares: bool) -> None:
        self._samples = samples
        self._compares = compares  # whether there is a second server to compare with
        self._sends_tensors: set[Server] = set()

    async def collect(self, server: Server) -> None:
        server.layouts, server.refusals = {}, {}
        for name, sample in self._samples.items():
            renders_images = IMAGE in server.layouts and server not in self._sends_tensors
            if name == LARGE_IMAGE and not (self._compares and renders_images):
                continue
            answer = await _render(server, sample)
            if answer.is_too_large or answer.at("features", "kwargs_data"):
                self._sends_tensors.add(server)
            try:
                server.layouts[name] = server.identity.engine.parse_layout(answer.body, None)
            except ValueError:
                server.refusals[name] = answer

    def judge(self, renderers: Sequence[Server]) -> None:
        """`renderers` are those among which the router would choose."""
        for server in renderers:
            self._judge_routes(server, renderers)
            report = server.visit.report
            if server in self._sends_tensors:
                problem = 'sends tensors despite mm_payload: "none", which is too slow to use'
                report.fail("tensors", server.url, problem, _UPGRADE)
            elif IMAGE in server.layouts:
                report.ok("tensors", server.url, "renders an image without its tensors")

    def _judge_routes(self, server: Server, renderers: Sequence[Server]) -> None:
        report = server.visit.report
        apis_by_problem: dict[tuple[str, str], list[str]] = {}
        for api in APIS.values():
            if answer := server.refusals.get(api.name):
                apis_by_problem.setdefault(_diagnose(server, answer), []).append(api.name)
        if not apis_by_problem:
            report.ok("render", server.url, "renders all four APIs")
        for (problem, cure), names in apis_by_problem.items():
            message = f"does not render {', '.join(names)} ({problem})"
            if cure == _TEMPLATE:  # then it does not serve them either
                report.warn("render", server.url, message, cure)
            elif all(any(name in other.layouts for other in renderers) for name in names):
                report.warn("render", server.url, f"{message}, so others do that for it", cure)
            else:
                report.fail("render", server.url, f"{message}, so they are routed by load", cure)


async def _render(server: Server, sample: Sample) -> Answer:
    path, fields = server.identity.engine.render_request(sample.api, None)
    return await server.post(path, b"".join(with_fields([server.spell(sample.body)], fields)))


def _diagnose(server: Server, answer: Answer) -> tuple[str, str]:
    if answer.status in (403, 404, 405):
        has_others = bool(server.layouts)
        return f"HTTP {answer.status}", _UPGRADE if has_others else _SCALE_OUT
    if answer.status == 200:
        return "its reply holds no layout", _UPGRADE
    if b"chat template" in answer.body:
        return "it has no chat template", _TEMPLATE
    return answer.problem, SEE_ITS_LOG
