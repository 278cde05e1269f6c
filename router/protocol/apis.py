"""The four generation APIs, and the routes that pass through without a layout."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False)
class Api:
    name: str
    path: str
    prompt_field: str

    @property
    def render_path(self) -> str:
        return f"{self.path}/render"


CHAT = Api("chat", "/v1/chat/completions", "messages")
COMPLETIONS = Api("completions", "/v1/completions", "prompt")
MESSAGES = Api("messages", "/v1/messages", "messages")
RESPONSES = Api("responses", "/v1/responses", "input")

APIS = {api.path: api for api in (CHAT, COMPLETIONS, MESSAGES, RESPONSES)}

JSON_PASS_THROUGH = frozenset(
    {
        "/v1/embeddings",
        "/rerank",
        "/v1/rerank",
        "/v2/rerank",
        "/score",
        "/v1/score",
        "/tokenize",
        "/detokenize",
        "/v1/messages/count_tokens",
    }
)
FORM_PASS_THROUGH = frozenset({"/v1/audio/transcriptions", "/v1/audio/translations"})
WITH_BODY = frozenset({*APIS, *JSON_PASS_THROUGH, *FORM_PASS_THROUGH})
