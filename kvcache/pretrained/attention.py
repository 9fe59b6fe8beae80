"""Causal attention after a past, with no dense mask where a kernel allows.

It plugs into transformers' attention interface. Outside our own passes, as in `generate`, it is
transformers' own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from kvcache.pretrained import operators
from kvcache.shapes.families import FAMILIES, Family

# From query, key and value as (1, heads, tokens, dim), and a scale, to (1, tokens, heads, dim).
Attention = Callable[[Any, Any, Any, float | None], torch.Tensor]

NAME = "kvcache"


def is_plain(config: Any) -> bool:
    return (
        FAMILIES.get(config.model_type, Family()).fast_path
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
        and operators.has_flash_on_gpu(storage.device)
    )


def exact(query: Any, key: Any, value: Any, scale: float | None) -> torch.Tensor:
    """The keys end where the queries do."""
    queries, keys = query.shape[2], key.shape[2]
    if query.is_cpu and queries < keys and operators.has_flash_on_cpu():
        return _past_and_suffix_on_cpu(query, key, value, scale).transpose(1, 2)
    mask = None if queries in (1, keys) else causal_lower_right(queries, keys)
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=queries == keys, scale=scale, enable_gqa=True
    ).transpose(1, 2)


def _past_and_suffix_on_cpu(query: Any, key: Any, value: Any, scale: float | None) -> torch.Tensor:
    """A CPU would need a dense mask for both at once, and would not skip what it hides."""
    _, kv_heads, keys, dim = key.shape
    reused, group = keys - query.shape[2], query.shape[1] // kv_heads
    rows = query.reshape(1, kv_heads, -1, dim)
    past, past_sums = operators.flash_on_cpu(
        rows, key[:, :, :reused], value[:, :, :reused], False, scale
    )
    own_key, own_value = (each[:, :, reused:].repeat_interleave(group, 1) for each in (key, value))
    own, own_sums = operators.flash_on_cpu(query, own_key, own_value, True, scale)
    past_share = (past_sums.reshape(own_sums.shape) - own_sums).sigmoid().to(own.dtype)
    return torch.lerp(own, past.reshape(own.shape), past_share[..., None])


def padded(slots: torch.Tensor, storage: torch.Tensor, past_parts: int) -> Attention:
    """The keys are a whole buffer, and the queries' slots in it are known only on the device."""
    if has_flash(storage):
        return _Flash(slots, past_parts)
    mask = torch.arange(storage.shape[1], device=slots.device) <= slots[:, None]

    def masked(query: Any, key: Any, value: Any, scale: float | None) -> torch.Tensor:
        return scaled_dot_product_attention(
            query, key, value, mask, scale=scale, enable_gqa=True
        ).transpose(1, 2)

    return masked


class _Flash:
    """The variable-length kernel reads lengths from the device, so a graph serves any past."""

    def __init__(self, slots: torch.Tensor, past_parts: int) -> None:
        self._parts = past_parts
        self._steps = torch.arange(max(past_parts, 1) + 1, dtype=torch.int32, device=slots.device)
        reused = slots[0].int()
        self._query_ends = self._steps[:2] * len(slots)
        if past_parts:
            self._key_ends = self._query_ends + reused
            self._past_ends = self._steps * reused // past_parts
        else:
            self._key_ends = self._steps[:2] * (reused + len(slots))
        self._row_ends: torch.Tensor | None = None

    def __call__(self, query: Any, key: Any, value: Any, scale: float | None) -> torch.Tensor:
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        count, parts, (_, kv_heads, dim) = len(query), self._parts, key.shape
        output, log_sums = operators.flash_on_gpu(
            query, key, value, self._query_ends, self._key_ends, count, True, scale
        )
        if not parts:
            return output[None]
        # Every query sees all of the past, so heads that share keys can be more rows of one head.
        group = query.shape[1] // kv_heads
        if self._row_ends is None:
            self._row_ends = self._steps * (count * group)
        rows = query.unflatten(1, (kv_heads, group)).transpose(1, 2).expand(parts, -1, -1, -1, -1)
        rows = rows.reshape(-1, kv_heads, dim)
        past, past_sums = operators.flash_on_gpu(
            rows, key, value, self._row_ends, self._past_ends, count * group, False, scale
        )
        # Both become (parts + 1, tokens, KV heads, group, ...), and each part gets its true weight.
        past = past.view(parts, count, group, kv_heads, dim).transpose(2, 3)
        past_sums = past_sums.view(kv_heads, parts, count, group).permute(1, 2, 0, 3)
        outputs = torch.cat([past, output.view(1, count, kv_heads, group, dim)])
        weights = torch.cat(
            [past_sums, torch.unflatten(log_sums.T, 1, (kv_heads, group))[None]]
        ).softmax(0)
        merged: torch.Tensor = (outputs * weights[..., None]).sum(0).to(output.dtype)
        return merged.view(1, count, -1, dim)


def _attend(
    module: Any, query: Any, key: Any, value: Any, mask: Any, own_attention: Any = None, **rest: Any
) -> tuple[torch.Tensor, None]:
    if own_attention is None:
        return sdpa_attention_forward(module, query, key, value, mask, **rest)
    return own_attention(query, key, value, rest.get("scaling")).contiguous(), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
