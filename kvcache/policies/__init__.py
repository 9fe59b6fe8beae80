"""Policies see metadata and only decide. The store owns bytes, counters and the clock."""

from kvcache.errors import InputError
from kvcache.policies.checkpoints import AllBoundaries, LongestBoundary, NoCache

POLICIES: dict[str, type] = {
    "none": NoCache,
    "all": AllBoundaries,
    "longest": LongestBoundary,
}


def find_policy(policy: str) -> type:
    if not isinstance(policy, str) or policy not in POLICIES:
        raise InputError(f"unknown policy {policy!r}; the known ones are {', '.join(POLICIES)}")
    return POLICIES[policy]
