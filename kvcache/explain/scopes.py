"""Which fields keep equal prefixes apart."""

from collections import defaultdict
from collections.abc import Sequence

from kvcache.traces.context import scope_parts
from kvcache.traces.trace import Request


def splitting_fields(requests: Sequence[Request]) -> list[str]:
    scopes = [scope_parts(name) for name in {each.scope for each in requests}]
    values = defaultdict(set)
    for field in {field for parts in scopes for field in parts}:
        for parts in scopes:
            values[field].add(parts.get(field))
    return sorted(field for field, own in values.items() if len(own) > 1)
