"""A client's request, admitted and read."""

from dataclasses import dataclass

from aiohttp import web
from multidict import CIMultiDict

from router.fleet.identity import Group
from router.policy.demand import Demand
from router.policy.target import Target
from router.protocol.apis import Api
from router.protocol.layout import Prompt
from router.protocol.request import Request
from router.proxy.body import Body
from router.proxy.callers import Tenant
from router.render.job import Job


@dataclass(slots=True)
class Call:
    client: web.BaseRequest
    tenant: Tenant
    body: Body
    request: Request
    headers: CIMultiDict[str]  # for the engine
    job: Job | None  # None on a route without render
    api: Api | None
    received_at: float

    def demand(self, targets: list[Target], prompts: dict[Group, Prompt]) -> Demand:
        request, tenant = self.request, self.tenant
        return Demand(
            targets,
            prompts,  # type: ignore[arg-type]
            tenant.name,
            request.priority if tenant.priority is None else tenant.priority,
            request.streamed,
            request.max_output_tokens,
            generates=self.api is not None,
        )

    def let_go_of_body(self) -> None:
        """A stream may last for minutes after its body was last needed."""
        self.body.release()
        self.request.let_go_of_body()
        self.job = None
