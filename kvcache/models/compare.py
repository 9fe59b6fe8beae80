"""The one comparison of served outputs with recomputed ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_array(values: Any) -> NDArray[Any]:
    """A NumPy array as it is, or a torch tensor as float32 on the host."""
    array: NDArray[Any] = values if isinstance(values, np.ndarray) else values.float().cpu().numpy()
    return array


def error_between(served: Any, recomputed: Any) -> float:
    """The largest difference, relative to the largest recomputed value where that is above 1."""
    served, recomputed = as_array(served), as_array(recomputed)
    if served.shape != recomputed.shape:
        return float("inf")
    error = float(np.abs(served - recomputed).max()) / max(1.0, float(np.abs(recomputed).max()))
    # NaN would slip through every later `max` and `>`.
    return error if np.isfinite(error) else float("inf")
