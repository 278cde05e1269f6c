"""The four generation APIs, and the routes that pass through without a layout."""

import re
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False)
class Api:
    name: str
    path: str
    prompt_field: str


CHAT = Api("chat", "/v1/chat/completions", "messages")
COMPLETIONS = Api("completions", "/v1/completions", "prompt")
MESSAGES = Api("messages", "/v1/messages", "messages")
RESPONSES = Api("responses", "/v1/responses", "input")

APIS = {api.path: api for api in (CHAT, COMPLETIONS, MESSAGES, RESPONSES)}

BATCH_CHAT, COHERE_CHAT, COHERE_EMBED = f"{CHAT.path}/batch", "/cohere/v2/chat", "/v2/embed"
POOLING, SYSTEM_ONE, REALTIME = "/pooling", "/v1/systemone", "/v1/realtime"
# These run no model.
TOKENIZING = (
    "/tokenize",
    "/detokenize",
    "/v1/tokenize",
    "/v1/detokenize",
    "/v1/messages/count_tokens",
)
GENERATING = frozenset({*APIS, BATCH_CHAT, COHERE_CHAT})
JSON_PASS_THROUGH = (
    *(BATCH_CHAT, COHERE_CHAT, "/v1/embeddings", COHERE_EMBED, POOLING, "/classify"),
    *("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score", "/generative_scoring"),
    *("/v1/classify", SYSTEM_ONE, "/v1/decisions", *TOKENIZING),
)
FORM_PASS_THROUGH = ("/v1/audio/transcriptions", "/v1/audio/translations")
# The id has nothing that could make the path mean another route.
STORED_RESPONSE = re.compile(r"/v1/responses/((?!render(?:/|$))\w[\w.:-]{0,299})(/cancel)?", re.A)
