"""Causal attention after a past, with no dense mask where a kernel allows.

It plugs into transformers' attention interface. Outside our own passes, as in `generate`, it is
transformers' own.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "kvcache"
# Families whose attention is plainly causal, and whose forward pass never waits for the host.
_PLAIN_FAMILIES = ("gemma", "gpt2", "llama", "mistral", "qwen2", "qwen3")


def is_plain(config: Any) -> bool:
    return (
        config.model_type in _PLAIN_FAMILIES
        and config._attn_implementation == "sdpa"
        and not getattr(config, "sliding_window", None)
        and not getattr(config, "use_bidirectional_attention", False)
    )


def has_flash(storage: torch.Tensor) -> bool:
    head_dim = storage.shape[-1]
    return (
        storage.is_cuda
        and storage.element_size() == 2
        and head_dim % 8 == 0
        and head_dim <= 256
        and torch.cuda.get_device_capability(storage.device) >= (8, 0)
    )


class Exact:
    """The keys end where the queries do."""

    def __call__(self, query: Any, key: Any, value: Any, scale: float | None) -> torch.Tensor:
        queries, keys = query.shape[2], key.shape[2]
        mask = None if queries in (1, keys) else causal_lower_right(queries, keys)
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=queries == keys, scale=scale, enable_gqa=True
        ).transpose(1, 2)


@dataclass
class Padded:
    """The keys are a whole buffer, and the queries' slots in it are known only on the device."""

    slots: torch.Tensor
    storage: torch.Tensor

    def __post_init__(self) -> None:
        self._mask = None
        if has_flash(self.storage):
            ends = torch.arange(2, dtype=torch.int32, device=self.slots.device)
            self._ends = ends * len(self.slots), ends * (self.slots[-1] + 1).int()
        else:
            keys = torch.arange(self.storage.shape[1], device=self.slots.device)
            self._mask = keys <= self.slots[:, None]

    def __call__(self, query: Any, key: Any, value: Any, scale: float | None) -> torch.Tensor:
        if self._mask is not None:
            return scaled_dot_product_attention(
                query, key, value, self._mask, scale=scale, enable_gqa=True
            ).transpose(1, 2)
        # The variable-length kernel reads its lengths from the device, so one graph serves every
        # length of past. It takes (tokens, heads, head_dim), and aligns causality to the end.
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        output: torch.Tensor = torch.ops.aten._flash_attention_forward(
            query, key, value, *self._ends, len(query), len(key), 0.0, True, False, scale=scale
        )[0]
        return output[None]


def _attend(
    module: Any, query: Any, key: Any, value: Any, mask: Any, own_attention: Any = None, **rest: Any
) -> tuple[torch.Tensor, None]:
    if own_attention is None:
        return sdpa_attention_forward(module, query, key, value, mask, **rest)
    return own_attention(query, key, value, rest.get("scaling")).contiguous(), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
