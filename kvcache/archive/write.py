"""Write a run's files."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import to_builtins

from kvcache.archive.format import ARRAYS, MANIFEST, RESULTS, prompts_digest, sha256
from kvcache.archive.schema import Asked, Manifest, Prompts, PromptsFacts, Results
from kvcache.files import write_whole
from kvcache.traces.trace import Trace


def list_prompts(seed: int, name: str, trace: Trace) -> tuple[Prompts, PromptsFacts]:
    """For the results, and what the manifest says of them."""
    asked = [Asked(each.scope, np.asarray(each.tokens).tolist()) for each in trace.requests]
    facts = PromptsFacts(
        seed, name, trace.format, list(trace.notes), len(asked), prompts_digest(asked)
    )
    return Prompts(seed, name, asked), facts


def write_archive(
    folder: Path, manifest: Manifest, results: Results, arrays: dict[str, Any]
) -> None:
    """The manifest gains the hashes of the other files."""
    write_whole(folder / RESULTS, json.dumps(to_builtins(results), separators=(",", ":")).encode())
    packed = io.BytesIO()
    np.savez(packed, **arrays)
    write_whole(folder / ARRAYS, packed.getvalue())
    manifest.files = {name: sha256(folder / name) for name in (RESULTS, ARRAYS)}
    write_whole(folder / MANIFEST, json.dumps(to_builtins(manifest), indent=1).encode())
