"""The LRU policies again, from their description alone: scopes and tokens in, outcomes out."""

from collections import OrderedDict
from collections.abc import Iterator

from kvcache.audit.prefixes import Outcome, Prompt

REPLAYED = {"none": "nothing", "all": "checkpoints", "longest": "checkpoints", "paged-lru": "pages"}


def replay(policy: str, prompts: list[Prompt], room_pages: int) -> Iterator[Outcome]:
    if policy == "paged-lru":
        return _pages(prompts, room_pages)
    if policy == "none":
        return (Outcome(0, [], []) for _ in prompts)
    return _checkpoints(prompts, room_pages, every_boundary=policy == "all")


def _checkpoints(prompts: list[Prompt], room_pages: int, every_boundary: bool) -> Iterator[Outcome]:
    held: OrderedDict[int, int] = OrderedDict()  # prefix -> its pages, oldest first
    free_pages = room_pages
    for prompt in prompts:
        boundaries = list(enumerate(prompt.prefixes, 1))
        reused = max((pages for pages, prefix in boundaries if prefix in held), default=0)
        if reused:
            held.move_to_end(prompt.prefixes[reused - 1])
        outcome = Outcome(reused, [], [])
        for pages, prefix in boundaries if every_boundary else boundaries[-1:]:
            if reused < pages <= room_pages:
                while free_pages < pages:
                    oldest, freed_pages = held.popitem(last=False)
                    free_pages += freed_pages
                    outcome.evicted.append(oldest)
                held[prefix] = pages
                free_pages -= pages
                outcome.admitted.append(prefix)
        yield outcome


def _pages(prompts: list[Prompt], room_pages: int) -> Iterator[Outcome]:
    held: OrderedDict[int, None] = OrderedDict()
    for prompt in prompts:
        wanted = prompt.prefixes[:room_pages]
        admitted = [prefix for prefix in wanted if prefix not in held]
        # Deepest first, so that a page is always newer than the pages after it.
        for prefix in reversed(wanted):
            held[prefix] = None
            held.move_to_end(prefix)
        evicted = [held.popitem(last=False)[0] for _ in range(len(held) - room_pages)]
        yield Outcome(len(wanted) - len(admitted), evicted, admitted)
