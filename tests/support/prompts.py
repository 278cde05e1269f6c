"""Request bodies, and the mock's tokenizer: a token a word, with no template."""

import hashlib
import json
from dataclasses import dataclass, field
from zlib import crc32

MODEL = "mock"
BLOCK = 16
MEDIA_TOKENS = 32
PLACEHOLDER = 0

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
API_PATHS = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)

_MODALITIES = ("image", "video", "audio")


def words(count, seed="w"):
    """A text of `count` tokens. With one seed, a shorter text starts a longer one."""
    return " ".join(f"{seed}{number}" for number in range(count))


def chat(*contents, **fields):
    """Turns alternate, starting with the user's."""
    turns = [
        {"role": "assistant" if number % 2 else "user", "content": content}
        for number, content in enumerate(contents or ["hello"])
    ]
    return {"model": MODEL, "messages": turns, **fields}


def body_for(path, text="hello", **fields):
    if path == COMPLETIONS:
        return {"model": MODEL, "prompt": text, "max_tokens": 3, **fields}
    if path == RESPONSES:
        return {"model": MODEL, "input": text, "max_output_tokens": 3, **fields}
    return chat(text, **{"max_tokens": 3, **fields})


def text_part(text):
    return {"type": "text", "text": text}


def media_part(content, modality="image", **fields):
    url = f"data:{modality}/mock;base64,{content}"
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}, **fields}


@dataclass
class Rendered:
    tokens: list = field(default_factory=list)
    media: list = field(default_factory=list)  # of (modality, identifier, offset, length)
    salt: str | None = None

    def add(self, value, media_tokens):
        if isinstance(value, str):
            if value.startswith("x-anthropic-billing-header"):
                return  # vLLM drops it
            self.tokens += [
                1 + crc32(word.encode(errors="replace")) % 50_000 for word in value.split()
            ]
        elif isinstance(value, int):
            self.tokens.append(value)
        elif isinstance(value, list):
            for item in value:
                self.add(item, media_tokens)
        elif isinstance(value, dict):
            modality = next((one for one in _MODALITIES if one in value.get("type", "")), None)
            if not modality:
                self.add(value.get("content") or value.get("text"), media_tokens)
                return
            identifier = value.get("uuid") or hashlib.sha256(json.dumps(value).encode()).hexdigest()
            self.media.append((modality, identifier, len(self.tokens), media_tokens))
            self.tokens += [PLACEHOLDER] * media_tokens

    def reply(self):
        """As a render route answers."""
        hashes, places = {}, {}
        for modality, identifier, offset, length in self.media:
            hashes.setdefault(modality, []).append(identifier)
            places.setdefault(modality, []).append({"offset": offset, "length": length})
        features = {"mm_hashes": hashes, "mm_placeholders": places} if self.media else None
        return {"token_ids": self.tokens, "features": features, "cache_salt": self.salt}


def render(body, media_tokens=MEDIA_TOKENS):
    rendered = Rendered(salt=body.get("cache_salt"))
    for name in ("system", "instructions", "messages", "prompt", "input"):
        rendered.add(body.get(name), media_tokens)
    return rendered
