"""The media items that one engine's encoder need not see again."""

from collections import OrderedDict

# vLLM sizes this cache by the larger of its batch and the model's largest item, and exports
# neither. Too small a guess only forgoes some credit.
DEFAULT_CAPACITY_TOKENS = 16_384


class EncoderCache:
    """Like the engine's, it is sized in tokens and drops the least recently used item."""

    def __init__(self, capacity_tokens: int = DEFAULT_CAPACITY_TOKENS) -> None:
        self.capacity_tokens = capacity_tokens
        self.tokens = 0
        self._items: OrderedDict[str, int] = OrderedDict()

    def __contains__(self, identifier: str) -> bool:
        return identifier in self._items

    def __len__(self) -> int:
        return len(self._items)

    def store(self, identifier: str, tokens: int) -> None:
        self.remove(identifier)
        self._items[identifier] = size = max(1, tokens)
        self.tokens += size
        # The newest always stays: an engine's cache fits any item that the engine accepts.
        while self.tokens > self.capacity_tokens and len(self._items) > 1:
            self.tokens -= self._items.popitem(last=False)[1]

    def remove(self, identifier: str) -> None:
        self.tokens -= self._items.pop(identifier, 0)

    def clear(self) -> None:
        self._items.clear()
        self.tokens = 0
