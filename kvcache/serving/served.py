"""The one record of what became of each request."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.float64]


@dataclass(frozen=True)
class Served:
    """One item for each request of the trace. All is NaN for one that was not served."""

    arrival_s: Column  # when it was sent
    cached_tokens: Column  # from any tier
    ttft_s: Column
    total_s: Column
    host_tokens: Column
    disk_tokens: Column
    queue_s: Column
    load_s: Column  # from a tier
    prefill_s: Column  # the rest of its TTFT is spent outside the engine
    preemptions: Column
    replica: Column

    @staticmethod
    def empty_table(requests: int) -> Column:
        """With a row for each request, and the fields as its columns."""
        return np.full((requests, len(Served.__dataclass_fields__)), np.nan)
