"""Lay out a CPU model's weights for oneDNN once, as torch.compile's freezing would.

The stock kernel lays them out again in every pass, which is most of the cost of a short one.
"""

import platform
from functools import partial
from typing import Any

import torch


def pack_linear_layers(network: Any) -> None:
    if (
        (network.device.type, network.dtype) != ("cpu", torch.float32)
        or platform.machine().lower() not in ("x86_64", "amd64")
        or not torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    ):
        return
    for layer in network.modules():
        if type(layer) is torch.nn.Linear:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, None)
            layer.weight = torch.nn.Parameter(packed, requires_grad=False)
            vars(layer)["forward"] = partial(_linear, packed, layer.bias)


def _linear(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
