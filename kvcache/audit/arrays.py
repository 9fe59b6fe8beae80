"""Recompute the errors from the arrays that the first round kept."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from kvcache.archive.format import ARRAYS, MAX_FILE_BYTES, DamagedArchiveError, require
from kvcache.archive.schema import RequestRecord, TraceRecord


def check_arrays(path: Path, traces: list[TraceRecord]) -> int:
    """Return the number of arrays checked."""
    first_round = {
        f"{trace_index}-{index}": record
        for trace_index, trace in enumerate(traces)
        if trace.round == 0
        for index, record in enumerate(trace.requests)
    }
    expected = {f"{name}-{side}" for name in first_round for side in ("served", "recomputed")}
    try:
        with zipfile.ZipFile(path) as packed:
            unpacked_bytes = sum(member.file_size for member in packed.infolist())
        require(unpacked_bytes <= MAX_FILE_BYTES, f"{ARRAYS} unpacks to more than 4 GiB")
        with np.load(path, allow_pickle=False) as arrays:
            odd = sorted(expected.symmetric_difference(arrays.files))
            require(not odd, f"{ARRAYS} lacks an array or has one too many: {odd[:3]}")
            for name, record in first_round.items():
                _check_pair(name, arrays[f"{name}-served"], arrays[f"{name}-recomputed"], record)
    except DamagedArchiveError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise DamagedArchiveError(f"{ARRAYS} can't be read as plain arrays: {error}") from None
    return len(expected)


def _check_pair(name: str, served: Any, recomputed: Any, record: RequestRecord) -> None:
    require(
        served.ndim == 2
        and served.size
        and served.dtype.kind == recomputed.dtype.kind == "f"
        and served.shape == recomputed.shape
        and 0 < len(served) <= record.computed_tokens,
        f"the arrays {name} have the wrong shape or type",
    )
    error = float(np.max(np.abs(served - recomputed))) / max(float(np.max(np.abs(recomputed))), 1.0)
    recorded = [record.kept_error]
    if len(served) == record.computed_tokens:
        recorded.append(record.error)
    for claim in recorded:
        require(error == claim, f"the arrays {name} differ by {error:.3g}, not by {claim}")
