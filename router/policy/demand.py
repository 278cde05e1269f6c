"""A request, as the policy sees it."""

from collections.abc import Hashable, Mapping, Sequence

import msgspec

from router.policy.target import Target
from router.protocol.batch import MAX_SEQUENCES
from router.protocol.prompt import Prompt


class Demand(msgspec.Struct, eq=False):
    candidates: Sequence[Target]
    prompts: Mapping[Hashable, Prompt]  # by `Target.group`
    tenant: str = ""
    priority: int = 0  # lower is sooner, as in vLLM
    streamed: bool = False  # else no first token is seen
    max_output_tokens: int | None = None
    generates: bool = True  # false for embeddings, tokenize and the like, which are never held
    is_prefilled: bool = False  # the target computes nothing of the prompt, but holds all of it
    batch: int = 1  # its prompts, whose tokens the `Prompt` adds up
    samples: int = 1  # of each prompt
    may_pull: bool = False  # from any of its target's `sources`
    is_warming: bool = False  # the router's own, and so not typical of requests

    @property
    def sequences(self) -> int:
        """As the engine counts them among its running requests."""
        return min(self.batch * self.samples, MAX_SEQUENCES) if self.generates else 1

    def prompt_for(self, group: Hashable) -> Prompt:
        """A target may have changed its group since the request was laid out."""
        if len(self.prompts) == 1:
            return next(iter(self.prompts.values()))
        if group in self.prompts:
            return self.prompts[group]
        return Prompt.unknown(max((one.total_tokens for one in self.prompts.values()), default=0))
