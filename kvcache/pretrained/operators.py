"""torch's private operators. Each is tried once against the public call, which takes its place if
a release has removed or changed it."""

import platform
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# oneDNN keeps a few MiB for each number of rows that it has seen, so it sees only a few numbers.
_ROW_COUNTS = (1, 2, *range(4, 32, 4), *range(32, 64, 8), *range(64, 257, 16))
_BLOCK_ROWS = _ROW_COUNTS[-1]


class Attended(NamedTuple):
    output: Tensor
    log_sums: Tensor  # of the exponentials of each query's scores, to merge it with another part


def _agrees(private: Callable[[], Tensor], public: Callable[[], Tensor]) -> bool:
    try:
        return torch.allclose(private().float(), public().float(), atol=0.02)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False


def _samples(*shape: int) -> Tensor:
    """Not random, so that the caller's generator is left alone."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).sin().reshape(shape)


def _packed(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    return packed


def _packed_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    def product(rows: Tensor) -> Tensor:
        count = len(rows)
        if padding := _ROW_COUNTS[bisect_left(_ROW_COUNTS, count)] - count:
            rows = functional.pad(rows, (0, 0, 0, padding))
        result: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            rows, weight, bias, "none", [], ""
        )
        return result[:count] if padding else result

    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = (
        product(rows)
        if len(rows) <= _BLOCK_ROWS
        else torch.cat([product(block) for block in torch.split(rows, _BLOCK_ROWS)])
    )
    return outputs.view(*inputs.shape[:-1], -1)


@cache
def can_pack() -> bool:
    weight, inputs = _samples(16, 8), _samples(2, 8)
    return platform.machine().lower() in ("x86_64", "amd64") and _agrees(
        lambda: _packed_linear(_packed(weight), None, inputs),
        lambda: functional.linear(inputs, weight),
    )


def pack_linear_layers(network: torch.nn.Module) -> None:
    """Lay out a CPU model's float32 weights for oneDNN once, as torch.compile's freezing would.

    The stock kernel lays them out again in every pass, which is most of the cost of a short one.
    """
    for layer in network.modules():
        if type(layer) is not torch.nn.Linear or layer.weight.dtype != torch.float32:
            continue
        if layer.weight.is_cpu and can_pack():
            packed = _packed(layer.weight)
            layer.weight = torch.nn.Parameter(packed, requires_grad=False)
            vars(layer)["forward"] = partial(_packed_linear, packed, layer.bias)


def flash_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float | None
) -> Attended:
    """Each is (1, heads, tokens, head_dim)."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    return Attended(*kernel(query, key, value, is_causal=causal, scale=scale))


@cache
def has_flash_on_cpu() -> bool:
    states = _samples(1, 2, 4, 8)
    return _agrees(
        lambda: flash_on_cpu(states, states, states, True, None).output,
        lambda: functional.scaled_dot_product_attention(states, states, states, is_causal=True),
    )


def flash_on_gpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_ends: Tensor,
    key_ends: Tensor,
    longest: int,
    causal: bool,
    scale: float | None,
) -> Attended:
    """Each is (tokens, heads, head_dim), and the log-sums (heads, tokens). The ends are tensors."""
    output, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, query_ends, key_ends, longest, len(key), 0.0, causal, False, scale=scale
    )
    return Attended(output, log_sums)


@cache
def has_flash_on_gpu(device: torch.device) -> bool:
    states = _samples(4, 2, 8).to(device, torch.float16)
    ends = torch.tensor([0, 4], dtype=torch.int32, device=device)
    by_head = states.transpose(0, 1)
    return _agrees(
        lambda: flash_on_gpu(states, states, states, ends, ends, 4, True, None).output.transpose(
            0, 1
        ),
        lambda: functional.scaled_dot_product_attention(by_head, by_head, by_head, is_causal=True),
    )
