"""A client's request, admitted and read."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from aiohttp import web
from multidict import CIMultiDict

from router.admin.journal import Story
from router.policy.demand import Demand
from router.policy.target import Target
from router.protocol.apis import Api
from router.protocol.layout import Prompt
from router.protocol.request import Request
from router.proxy.body import Body
from router.proxy.callers import RANK_HEADER, Tenant
from router.proxy.roster import Place
from router.proxy.tailor import Tailor
from router.render.job import Job


@dataclass(slots=True)
class Call:
    client: web.BaseRequest
    tenant: Tenant
    body: Body
    request: Request
    headers: CIMultiDict[str]  # for the engine
    api: Api | None
    story: Story
    refused_by: set[str]  # the URLs of backends that do not take its key
    job: Job | None = None  # None on a route without render
    tailor: Tailor | None = None  # None if every engine gets the same body
    release_images: Callable[[], None] | None = None

    def demand(self, targets: Sequence[Target], prompts: Mapping[Hashable, Prompt]) -> Demand:
        request, tenant = self.request, self.tenant
        return Demand(
            targets,
            prompts,
            tenant.name,
            request.priority if tenant.priority is None else tenant.priority,
            request.streamed,
            request.max_output_tokens,
            self.api is not None,
        )

    def headers_for(self, place: Place) -> CIMultiDict[str]:
        if not place.rank.pin:
            return self.headers
        headers = self.headers.copy()
        headers[RANK_HEADER] = place.rank.pin
        return headers

    def let_go_of_body(self) -> None:
        """A stream may last for minutes after its body was last needed."""
        self.body.release()
        self.request.let_go_of_body()
        self.job = self.tailor = None
        if self.release_images:
            self.release_images()
            self.release_images = None
