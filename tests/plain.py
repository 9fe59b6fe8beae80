"""Slow, obvious versions of the decoder and the store, to compare the real ones with."""

import math
from operator import itemgetter
from types import MappingProxyType

import numpy as np


def plain_states(tokens, seed=7, dim=16, layers=2, vocab=32):
    rng = np.random.default_rng(seed)
    embedding = rng.normal(0, 0.3, (vocab, dim))
    states = []
    for position, token in enumerate(tokens):
        angles = [position / 10000 ** (2 * (column // 2) / dim) for column in range(dim)]
        wave = [(math.cos if column % 2 else math.sin)(a) for column, a in enumerate(angles)]
        states.append(embedding[token] + wave)
    for _ in range(layers):
        wq, wk, wv = (rng.normal(0, 0.25, (dim, dim)) for _ in range(3))
        keys, values = np.array(states) @ wk, np.array(states) @ wv
        for position, state in enumerate(states):
            scores = keys[: position + 1] @ (state @ wq) / math.sqrt(dim)
            weights = np.exp(scores - scores.max())
            states[position] = np.tanh(state + weights / weights.sum() @ values[: position + 1])
    return np.array(states)


class PlainCheckpoints:
    """`query` returns the tokens reused, the evictions, and the tokens copied and held."""

    def __init__(self, policy, budget_tokens, stride):
        self.policy, self.budget_tokens, self.stride = policy, budget_tokens, stride
        self.entries = []  # (scope, prefix), least recently used first

    def held(self):
        return sum(len(prefix) for _, prefix in self.entries)

    def query(self, scope, tokens):
        ends = [] if self.policy == "none" else list(range(self.stride, len(tokens), self.stride))
        reused = max((end for end in ends if (scope, tokens[:end]) in self.entries), default=0)
        if reused:
            self.entries.remove((scope, tokens[:reused]))
            self.entries.append((scope, tokens[:reused]))
        evictions, copied = 0, reused
        for end in ends if self.policy == "all" else ends[-1:]:
            if reused < end <= self.budget_tokens:
                while self.held() + end > self.budget_tokens:
                    del self.entries[0]
                    evictions += 1
                self.entries.append((scope, tokens[:end]))
                copied += end
        return reused, evictions, copied, self.held()


class PlainPages:
    """One dictionary entry for each page, and a search of them all for each eviction."""

    ORDERS = MappingProxyType(
        {
            "paged-lru": itemgetter("used"),
            "paged-fifo": itemgetter("admitted"),
            "paged-lfu": itemgetter("hits", "used"),
        }
    )

    def __init__(self, policy, budget_tokens, stride):
        self.order, self.stride = self.ORDERS[policy], stride
        self.room = budget_tokens // stride
        self.pages = {}
        self.now = 0

    def query(self, scope, tokens):
        self.now += 1
        path = [(scope, *tokens[:end]) for end in range(self.stride, len(tokens), self.stride)]
        reused = evictions = admitted = 0
        for name in path[: self.room]:
            if name in self.pages:
                self.pages[name]["used"] = self.now
                self.pages[name]["hits"] += 1
                reused += 1
                continue
            if len(self.pages) == self.room:
                parents = {page[: -self.stride] for page in self.pages}
                ends = self.pages.keys() - parents - set(path)
                del self.pages[min(ends, key=lambda page: self.order(self.pages[page]))]
                evictions += 1
            self.pages[name] = {"used": self.now, "admitted": self.now, "hits": 0}
            admitted += 1
        stride = self.stride
        return reused * stride, evictions, (reused + admitted) * stride, len(self.pages) * stride
