"""The hits of `paged-fifo` without an index, three times as quickly.

A page can go only after all that hang from it, so FIFO over leaves is LRU in which a request
refreshes its prefix only if it stores something. Each page is then held on one request's account.
"""

from collections.abc import Sequence

from kvcache.index.node import Node


class Fifo:
    def __init__(self, tips: Sequence[Node | None], stride: int) -> None:
        """`tips` has the last node of each request, in a tree that never evicted."""
        numbers: dict[Node, int] = {}
        self._paths: list[list[int]] = []
        for node in tips:
            path = []
            while node and node.parent:
                path.append(numbers.setdefault(node, len(numbers)))
                node = node.parent
            self._paths.append(path[::-1])
        self._stop_pages = [node.stop // stride for node in numbers]

    def pages_held(self, room_pages: int) -> list[int]:
        """For each request, how many of its pages are there when it comes."""
        stop_pages, count = self._stop_pages, len(self._paths)
        # A request's account is its pages from `first` to `last`. Nobody's is empty.
        first, last = [0] * (count + 1), [0] * (count + 1)
        owners = [count] * len(stop_pages)
        held, oldest, free_pages = [], 0, room_pages
        for request, path in enumerate(self._paths):
            found = 0
            for node in path:
                if last[owners[node]] < stop_pages[node]:
                    found = max(found, last[owners[node]])
                    break
                found = stop_pages[node]
            held.append(found)
            wanted = path and stop_pages[path[-1]]
            if not wanted or found in (wanted, room_pages):
                continue
            for node in path:
                first[owners[node]], owners[node] = stop_pages[node], request
            last[request] = wanted = wanted if wanted < room_pages else room_pages
            free_pages -= wanted - found
            while free_pages < 0:
                account_pages = last[oldest] - first[oldest]
                if account_pages > -free_pages:
                    last[oldest] += free_pages
                    free_pages = 0
                else:
                    free_pages += account_pages if account_pages > 0 else 0
                    last[oldest] = 0
                    oldest += 1
        return held
