"""The real runner: a SmolVLM model on torch and transformers."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import torch
import transformers

from router.tools.engine.download import ModelError, first_line
from router.tools.engine.paged import ATTENTION, PagedBatch
from router.tools.engine.prompt import Media, Prompt
from router.tools.engine.runner import Picture, Turn
from router.tools.engine.scheduler import Limits, Step, Work

# An image's embeddings stand between two marker tokens and one, which vLLM counts as part of it.
MARKERS_BEFORE, MARKERS_AFTER = 2, 1

# vLLM's threshold. Dividing by less could overflow.
GREEDY_BELOW = 1e-5


class SmolVlmRunner:
    default_kv_tokens = 16_384

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            config = transformers.AutoConfig.from_pretrained(folder)
            if config.model_type != "idefics3":
                raise ValueError(f"its type is {config.model_type}, and SmolVLM's is idefics3")
            self._processor = transformers.AutoProcessor.from_pretrained(folder)
            self.model = transformers.AutoModelForImageTextToText.from_pretrained(
                folder,
                # At lower precision, a cached prefix could change the answer.
                dtype=torch.float32,
                attn_implementation={"text_config": ATTENTION, "vision_config": "sdpa"},
            ).to(self._device)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot load {name} ({first_line(error)})") from error
        self.context_tokens: int = config.text_config.max_position_embeddings
        self.vocabulary_size: int = config.text_config.vocab_size
        self._stop_token: int | None = self._processor.tokenizer.eos_token_id
        self._tile_edge: int = config.vision_config.image_size
        self._encoded: dict[Media, torch.Tensor] = {}
        # One thread each, so that a render need not wait for a step.
        self._input_thread = ThreadPoolExecutor(1)
        self._model_thread = ThreadPoolExecutor(1)

    def stop_token(self, has_output_limit: bool) -> int | None:
        return self._stop_token

    def allocate(self, limits: Limits) -> None:
        text = self.model.config.text_config
        heads = (text.num_hidden_layers, 2, text.num_key_value_heads)
        shape = (*heads, limits.num_gpu_blocks, limits.block_size, text.head_dim)
        try:
            self.kv_cache = torch.empty(shape, device=self._device)
        except RuntimeError as error:
            raise MemoryError from error

    async def tokenize(self, text: str) -> Sequence[int]:
        encode = self._processor.tokenizer.encode
        tokens: list[int] = await asyncio.wrap_future(self._input_thread.submit(encode, text))
        return tokens

    async def render(self, turns: Sequence[Turn]) -> Prompt:
        return await asyncio.wrap_future(self._input_thread.submit(self._render, turns))

    def detokenize(self, tokens: Sequence[int]) -> str:
        return str(self._processor.tokenizer.decode(tokens, skip_special_tokens=True))

    def tensor(self, item: Media) -> bytes:
        return item.pixels

    async def run(self, step: Step) -> Sequence[Sequence[int]]:
        return await asyncio.wrap_future(self._model_thread.submit(self._run, step))

    def _render(self, turns: Sequence[Turn]) -> Prompt:
        processor = self._processor
        messages = [
            {"role": turn.role, "content": list(map(_content, turn.parts or [""]))}
            for turn in turns
        ]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        pictures = [part for turn in turns for part in turn.parts if isinstance(part, Picture)]
        if not pictures:
            return Prompt(processor.tokenizer.encode(text, add_special_tokens=False))
        inputs = processor(
            text=text,
            images=[picture.image for picture in pictures],
            # One tile an image. The default is up to 17, which would take a CPU half a minute.
            size={"longest_edge": self._tile_edge},
            add_special_tokens=False,
            return_tensors="pt",
        )
        tokens, tiles = inputs["input_ids"][0], inputs["pixel_values"][0]
        starts = (tokens == processor.image_token_id).nonzero()[:: processor.image_seq_len]
        length = MARKERS_BEFORE + processor.image_seq_len + MARKERS_AFTER
        media = [
            Media(picture.identifier, int(start) - MARKERS_BEFORE, length, tile.numpy().tobytes())
            for picture, start, tile in zip(pictures, starts, tiles, strict=True)
        ]
        return Prompt(tokens.tolist(), media)

    def _run(self, step: Step) -> list[list[int]]:
        with torch.inference_mode():
            for item in step.forget:
                del self._encoded[item]
            for item in step.encode:
                self._encoded[item] = self._encode(item)
            batch = PagedBatch(self.kv_cache, step.work)
            hidden = self.model.model.text_model(
                inputs_embeds=torch.cat([self._embed(work) for work in step.work])[None],
                position_ids=batch.positions[None],
                use_cache=False,
                paged_batch=batch,
            ).last_hidden_state[0]
            logits = self.model.lm_head(hidden[[end - 1 for end in accumulate(batch.lengths)]])
            return [
                [_sample(row, work.request.temperature)] if work.samples else []
                for work, row in zip(step.work, logits, strict=True)
            ]

    def _encode(self, item: Media) -> torch.Tensor:
        pixels = torch.frombuffer(bytearray(item.pixels), dtype=torch.float32).to(self._device)
        tile = pixels.view(1, 3, self._tile_edge, self._tile_edge)
        parts = self.model.model
        return parts.connector(parts.vision_model(pixel_values=tile).last_hidden_state)[0]

    def _embed(self, work: Work) -> torch.Tensor:
        tokens = work.request.chain.tokens[work.start : work.stop].tolist()
        embeddings = self.model.get_input_embeddings()(torch.tensor(tokens, device=self._device))
        for item in work.request.prompt.media:
            first = item.offset + MARKERS_BEFORE
            # A cache hit or a chunk can end inside an image.
            start, stop = max(first, work.start), min(item.end - MARKERS_AFTER, work.stop)
            if start < stop:
                rows = self._encoded[item][start - first : stop - first]
                embeddings[start - work.start : stop - work.start] = rows
        return embeddings


def _content(part: str | Picture) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def _sample(logits: torch.Tensor, temperature: float) -> int:
    if temperature < GREEDY_BELOW:
        return int(logits.argmax())
    return int(torch.multinomial((logits.double() / temperature).softmax(0), 1))
