"""The three traces of the reference experiment: twelve requests of twelve tokens."""

from kvcache.traces.trace import Request, Trace

# For each trace: the first tokens of its prefixes, and its scopes. Requests take each in turn.
REFERENCE_TRACES = {
    "hot-prefix": ((1,), ("tenant-a",)),
    "alternating-branches": ((1, 13), ("tenant-a",)),
    "three-scopes": ((1,), ("tenant-a", "tenant-b", "tenant-c")),
}


def reference_trace(name: str) -> Trace:
    first_tokens, scopes = REFERENCE_TRACES[name]
    requests = []
    for index in range(12):
        first = first_tokens[index % len(first_tokens)]
        tokens = [*range(first, first + 8), 21, 22, 23, 24 + index % 6]
        requests.append(Request(scopes[index % len(scopes)], tokens))
    return Trace(name, requests)
