"""Whether the servers render what the router would ask them to."""

from collections.abc import Mapping, Sequence

from router.engines.base import Failure, LayoutRoute
from router.fleet.levels import COSTS, cure
from router.layout.renderers import with_fields
from router.protocol.apis import APIS, CHAT, Api
from router.protocol.request import Caller, read_request
from router.tools.doctor.samples import IMAGE, LARGE_IMAGE, Sample, chat
from router.tools.doctor.servers import SEE_ITS_LOG, Answer, Engine, Server

_SCALE_OUT = "Start it with --enable-scale-out, or name a render server with --render."
_TEMPLATE = "If clients use those, start it with --chat-template FILE."
_UPGRADE = "Upgrade it to vLLM 0.32 or later."
_NO_ROUTE = Answer(404)


async def check_trust(server: Server) -> bool:
    """Whether it takes the `mm_processor_kwargs` that the router adds to requests."""
    body = chat("Hello", mm_processor_kwargs=server.model_settings.mm_processor_kwargs)
    path = (
        CHAT.path
        if isinstance(server, Engine)
        else _routes(server, CHAT, server.spell(body))[0].path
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
        server.layouts, server.refusals, server.levels = {}, {}, {}
        for name, sample in self._samples.items():
            renders_images = IMAGE in server.layouts and server not in self._sends_tensors
            if name == LARGE_IMAGE and not (self._compares and renders_images):
                continue
            route, answer = await _render(server, sample)
            if answer.is_too_large or answer.at("features", "kwargs_data"):
                self._sends_tensors.add(server)
            try:
                if not route:
                    raise ValueError
                server.layouts[name] = route.parse(answer.body, None)
                server.levels[name] = route.level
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
        report, engine = server.visit.report, server.identity.engine
        lacks = [name for name in server.refusals if is_missing(server, server.refusals[name])]
        if (
            isinstance(server, Engine)
            and not any("render" in one.levels.values() for one in renderers)
            and lacks == list(server.refusals)
        ):
            level = "tokenize" if server.layouts else "content"
            found = f"{COSTS[level]} (level: {level})"
            if "layouts" in engine.FLAGS or not server.layouts:
                report.warn("render", server.url, found, cure(engine, "layouts"))
            else:
                report.ok("render", server.url, f"{found}, the best that {engine.NAME} has")
            return
        apis_by_problem: dict[tuple[str, str], list[str]] = {}
        for api in APIS.values():
            if answer := server.refusals.get(api.name):
                apis_by_problem.setdefault(_diagnose(server, answer), []).append(api.name)
        if not apis_by_problem:
            report.ok("render", server.url, "renders all four APIs (level: render)")
        for (problem, remedy), names in apis_by_problem.items():
            message = f"does not render {', '.join(names)} ({problem})"
            if remedy == _TEMPLATE:  # then it does not serve them either
                report.warn("render", server.url, message, remedy)
            elif all(any(name in other.layouts for other in renderers) for name in names):
                report.warn("render", server.url, f"{message}, so others do that for it", remedy)
            else:
                report.fail(
                    "render", server.url, f"{message}, so they are routed by their content", remedy
                )


def _routes(server: Server, api: Api, body: bytes) -> Sequence[LayoutRoute]:
    return server.identity.engine.layout_routes(api, read_request(api.path, body, Caller(0)))


def is_missing(server: Server, answer: Answer) -> bool:
    return answer is _NO_ROUTE or Failure.NO_ROUTE in server.identity.engine.diagnose(
        answer.status, answer.body
    )


async def _render(server: Server, sample: Sample) -> tuple[LayoutRoute | None, Answer]:
    """By the best route that the server has, as the router does."""
    body, answer = server.spell(sample.body), _NO_ROUTE
    for route in _routes(server, sample.api, body):
        answer = await server.post(route.path, b"".join(with_fields([body], route.fields)))
        if not is_missing(server, answer):
            return route, answer
    return None, answer


def _diagnose(server: Server, answer: Answer) -> tuple[str, str]:
    if is_missing(server, answer):
        has_others = "render" in server.levels.values()
        return f"HTTP {answer.status}", _UPGRADE if has_others else _SCALE_OUT
    if answer.status == 200:
        return "its reply holds no layout", _UPGRADE
    if b"chat template" in answer.body:
        return "it has no chat template", _TEMPLATE
    return answer.problem, SEE_ITS_LOG
