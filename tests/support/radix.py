"""A radix cache with pages of one token, which publishes events in SGLang's form and order."""

import itertools
import operator
from dataclasses import dataclass, field

import msgspec
import xxhash


@dataclass(eq=False)
class Node:
    parent: "Node | None"
    tokens: list[int]
    hashes: list[int]
    children: dict[int, "Node"] = field(default_factory=dict)
    used_at: int = 0


class RadixCache:
    def __init__(self, capacity):
        self.held = 0
        self._capacity = capacity
        self._root = Node(None, [], [])
        self._leaves = set()
        self._clock = itertools.count(1)

    def serve(self, tokens):
        """Returns how many of the tokens it held, and the batch of events that follows."""
        node, hit = self._match(tokens)
        events, rest = [], tokens[hit:]
        if removed := self._evict(len(rest), node):
            events.append({"type": "BlockRemoved", "block_hashes": removed, "medium": "GPU"})
        if rest:
            parent = node.hashes[-1] if node.hashes else None
            hashes = list(itertools.accumulate(rest, _hash, initial=parent or 0))[1:]
            leaf = node.children[rest[0]] = Node(node, rest, hashes, used_at=next(self._clock))
            self._leaves.discard(node)
            self._leaves.add(leaf)
            self.held += len(rest)
            stored = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": rest}
            events.append({"type": "BlockStored", **stored, "block_size": 1, "medium": "GPU"})
        return hit, msgspec.msgpack.encode([0.0, events, 0])

    def _match(self, tokens):
        """It splits the node in which the match ends, and no event says so."""
        node, hit = self._root, 0
        while hit < len(tokens) and (child := node.children.get(tokens[hit])):
            same = len([*itertools.takewhile(bool, map(operator.eq, child.tokens, tokens[hit:]))])
            if same < len(child.tokens):
                head = Node(node, child.tokens[:same], child.hashes[:same])
                node.children[tokens[hit]] = child.parent = head
                del child.tokens[:same], child.hashes[:same]
                head.children[child.tokens[0]], child = child, head
            node, hit, child.used_at = child, hit + same, next(self._clock)
        return node, hit

    def _evict(self, needed, in_use):
        removed = []
        while self.held + needed > self._capacity and (idle := self._leaves - {in_use}):
            leaf = min(idle, key=lambda one: one.used_at)
            self._leaves.remove(leaf)
            del leaf.parent.children[leaf.tokens[0]]
            if leaf.parent is not self._root and not leaf.parent.children:
                self._leaves.add(leaf.parent)
            self.held -= len(leaf.tokens)
            removed += leaf.hashes
        return removed


def _hash(parent, token):
    return xxhash.xxh3_64_intdigest(b"%d %d" % (parent, token)) - 2**63
