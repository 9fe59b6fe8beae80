"""Find a policy by its name."""

import hashlib
import importlib
import runpy
from functools import cache
from pathlib import Path

from kvcache.errors import InputError
from kvcache.policies.adaptive.policy import Adaptive
from kvcache.policies.checkpoints import AllBoundaries, CheckpointPolicy, LongestBoundary, NoCache
from kvcache.policies.classic import PagedFifo, PagedLfu, PagedLru
from kvcache.policies.paged import PagedPolicy
from kvcache.policies.s3fifo import PagedS3Fifo

POLICIES: dict[str, type] = {
    "none": NoCache,
    "all": AllBoundaries,
    "longest": LongestBoundary,
    "paged-lru": PagedLru,
    "paged-fifo": PagedFifo,
    "paged-lfu": PagedLfu,
    "paged-s3fifo": PagedS3Fifo,
    "adaptive": Adaptive,
}
DEFAULT_POLICY = "adaptive"
_STORES = {NoCache: "nothing", CheckpointPolicy: "checkpoints", PagedPolicy: "pages"}


def find_policy(policy: str | type) -> type:
    """The class behind a name, `file.py:Class`, `module:Class`, or a class itself."""
    found: object = policy
    if isinstance(policy, str):
        if policy in POLICIES:
            return POLICIES[policy]
        if ":" in policy:
            found = _load(policy)
    if isinstance(found, type) and issubclass(found, tuple(_STORES)):
        return found
    raise InputError(
        f"unknown policy {policy!r}; the known ones are {', '.join(POLICIES)}, "
        "or file.py:Class for a subclass of PagedPolicy"
    )


def describe_policy(policy: str) -> dict[str, str]:
    """For a run's manifest: what the policy stores and, for a user's file, that file's hash."""
    kind = find_policy(policy)
    description = {"stores": next(word for base, word in _STORES.items() if issubclass(kind, base))}
    if (source := policy.rpartition(":")[0]).endswith(".py"):
        description["sha256"] = hashlib.sha256(Path(source).read_bytes()).hexdigest()
    return description


@cache
def _load(reference: str) -> object:
    source, _, name = reference.rpartition(":")
    try:
        if source.endswith(".py"):
            names = runpy.run_path(source)
        else:
            names = vars(importlib.import_module(source))
    except (OSError, ImportError, SyntaxError, ValueError) as error:
        raise InputError(f"can't load the policy {reference!r}: {error}") from error
    if name not in names:
        raise InputError(f"can't load the policy {reference!r}: {source} defines no {name!r}")
    return names[name]
