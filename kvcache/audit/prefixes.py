"""Name every prefix of a trace by a number."""

from dataclasses import dataclass

from kvcache.archive.schema import Asked


@dataclass(frozen=True)
class Prompt:
    scope: str
    length: int
    # One number for each boundary, shortest first. Equal for the same scope and the same tokens.
    prefixes: list[int]


def number_prefixes(requests: list[Asked], stride: int) -> list[Prompt]:
    numbers: dict[tuple[object, ...], int] = {}
    prompts = []
    for request in requests:
        scope, tokens = request.scope, request.tokens
        prefixes: list[int] = []
        for end in range(stride, len(tokens), stride):
            name = (prefixes[-1] if prefixes else scope, *tokens[end - stride : end])
            prefixes.append(numbers.setdefault(name, len(numbers)))
        prompts.append(Prompt(scope, len(tokens), prefixes))
    return prompts


@dataclass(frozen=True)
class Outcome:
    """What one request did, in prefix numbers."""

    reused_boundaries: int
    evicted: list[int]
    admitted: list[int]
