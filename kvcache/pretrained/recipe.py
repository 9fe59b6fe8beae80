"""The peer to beat: transformers' documented way to reuse a prefix."""

import copy
from time import perf_counter_ns

import torch
from transformers import DynamicCache

from kvcache.pretrained.loading import cache_keyword
from kvcache.pretrained.model import PretrainedModel
from kvcache.tokens import TokenIds


class Recipe:
    """Prefill once, then deep-copy the cache for each request. The attention is stock."""

    def __init__(self, model: PretrainedModel, prefix: TokenIds) -> None:
        self._model, self._network = model, model._network
        self._keyword = cache_keyword(self._network)
        self._cache = DynamicCache(config=self._network.config)
        self._first_logits(prefix, self._cache)

    @torch.inference_mode()
    def _first_logits(self, tokens: TokenIds, cache: DynamicCache) -> torch.Tensor:
        ids = torch.tensor(tokens[None], device=self._model.device)
        logits: torch.Tensor = self._network(ids, logits_to_keep=1, **{self._keyword: cache}).logits
        return logits[0, -1]

    def logits(self, suffix: TokenIds) -> torch.Tensor:
        return self._first_logits(suffix, copy.deepcopy(self._cache))

    def elapsed_ns(self, suffix: TokenIds) -> int:
        started_ns = perf_counter_ns()
        self.logits(suffix)
        self._model.wait()
        return perf_counter_ns() - started_ns
