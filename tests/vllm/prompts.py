"""Seeded prompts, and their spelling in each API."""

import base64
import io
import random
from collections.abc import Iterator
from dataclasses import dataclass

from PIL import Image

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
APIS = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)
IMAGE_APIS = (CHAT, MESSAGES, RESPONSES)

# Each is one token for every model here.
_WORDS = ("river", "stone", "paper", "window", "garden", "market", "winter", "signal", "copper")


@dataclass(frozen=True)
class Picture:
    png_base64: str


Turn = list[str | Picture]
"""What one side says. A conversation is a list of turns, starting with the user's."""


class Prompts:
    """Tests share engines, so each has a seed of its own and its prompts start out cold."""

    def __init__(self, seed: str) -> None:
        self.rng = random.Random(seed)

    def words(self, count: int) -> str:
        return "".join(f" {word}" for word in self.rng.choices(_WORDS, k=count))

    def picture(self, colour: str = "gray") -> Picture:
        """A plain square, with a few specks that make its hash new."""
        image = Image.new("RGB", (256, 256), colour)
        for x in range(4):
            image.putpixel((x, 0), tuple(self.rng.randbytes(3)))
        png = io.BytesIO()
        image.save(png, "PNG")
        return Picture(base64.b64encode(png.getvalue()).decode())

    def branching(self) -> Iterator[str]:
        """Texts that repeat, cut short, extend or branch from recent ones, or are new."""
        history = [self.words(300)]
        while True:
            words = self.rng.choice(history[-8:]).split()
            kept = self.rng.choice([0, len(words), len(words), self.rng.randint(0, len(words))])
            text = "".join(f" {word}" for word in words[: min(kept, 600)])
            if not text or self.rng.random() < 0.7:
                text += self.words(self.rng.randint(20, 250))
            history.append(text)
            yield text


def prompt_fields(api: str, turns: list[Turn]) -> dict:
    if api == COMPLETIONS:
        return {"prompt": "".join(part for turn in turns for part in turn)}
    messages = [
        {"role": "assistant", "content": "".join(turn)}
        if number % 2
        else {"role": "user", "content": [_part(api, part) for part in turn]}
        for number, turn in enumerate(turns)
    ]
    return {"input" if api == RESPONSES else "messages": messages}


def _part(api: str, part: str | Picture) -> dict:
    if isinstance(part, str):
        return {"type": "input_text" if api == RESPONSES else "text", "text": part}
    if api == MESSAGES:
        source = {"type": "base64", "media_type": "image/png", "data": part.png_base64}
        return {"type": "image", "source": source}
    url = f"data:image/png;base64,{part.png_base64}"
    if api == RESPONSES:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "image_url", "image_url": {"url": url}}
