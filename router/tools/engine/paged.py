"""Attention over a paged KV cache, for a transformers language model.

All the work of a step is laid end to end as one sequence. Each layer writes the new keys and
values into their blocks, and then each request attends to the blocks of its own table. So a
cached block is read in place, whoever computed it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AttentionInterface

from router.tools.engine.scheduler import Work

ATTENTION = "warmroute"


class PagedBatch:
    """`cache` has the shape (layer, key or value, head, block, token in block, width)."""

    def __init__(self, cache: torch.Tensor, work: Sequence[Work]) -> None:
        block_size, device = cache.shape[4], cache.device
        self._cache = cache.flatten(3, 4)
        self.lengths = [piece.stop - piece.start for piece in work]
        self._contexts: list[tuple[torch.Tensor, torch.Tensor]] = []
        positions, new_slots = [], []
        for piece in work:
            context = torch.arange(piece.stop, device=device)
            blocks = torch.tensor(piece.blocks, device=device)
            slots = blocks[context // block_size] * block_size + context % block_size
            visible = context <= context[piece.start :, None]
            self._contexts.append((slots, visible))
            positions.append(context[piece.start :])
            new_slots.append(slots[piece.start :])
        self.positions = torch.cat(positions)
        self._new_slots = torch.cat(new_slots)

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        cache = self._cache[layer]
        cache[:, :, self._new_slots] = torch.cat([key, value])
        outputs = []
        queries = query.split(self.lengths, dim=2)
        for own_query, (slots, visible) in zip(queries, self._contexts, strict=True):
            keys, values = cache.index_select(2, slots).split(1)
            outputs.append(
                torch.nn.functional.scaled_dot_product_attention(
                    own_query, keys, values, attn_mask=visible, scale=scale, enable_gqa=True
                )
            )
        return torch.cat(outputs, dim=2).transpose(1, 2)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    paged_batch: PagedBatch,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    return paged_batch.attend(module.layer_idx, query, key, value, scaling), None


AttentionInterface.register(ATTENTION, _attention)
