"""A router of your own: keep each tenant on one replica, unless that one is much busier."""

import zlib
from collections.abc import Sequence

from kvcache import Incoming, Replica, Router


class ByTenant(Router):
    def __init__(self, slack: int = 4) -> None:
        self.slack = slack

    def choose(self, request: Incoming, replicas: Sequence[Replica]) -> int:
        home = zlib.crc32(request.scope.encode()) % len(replicas)
        loads = [replica.requests for replica in replicas]
        return home if loads[home] <= min(loads) + self.slack else loads.index(min(loads))
