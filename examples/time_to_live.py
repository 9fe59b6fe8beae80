"""A policy of your own: drop what has not been used for a while, as hosted APIs do."""

from kvcache import PagedPolicy, Run


class TimeToLive(PagedPolicy):
    """LRU, and nothing outlives `ttl_s` since its last use, even if there is room."""

    def __init__(self, budget_bytes: int, stride: int, ttl_s: float = 300) -> None:
        super().__init__(budget_bytes, stride)
        self.ttl_s = ttl_s

    def expired(self, now_s: float) -> Run | None:
        oldest = self.queue.first()
        if oldest and oldest.last_used_s is not None and now_s - oldest.last_used_s > self.ttl_s:
            return oldest
        return None
