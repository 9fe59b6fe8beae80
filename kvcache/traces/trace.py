"""What every source of requests produces."""

from dataclasses import dataclass
from typing import NamedTuple

from kvcache.traces.tokens import Tokens


class Request(NamedTuple):
    scope: str
    tokens: Tokens


@dataclass(frozen=True)
class Trace:
    name: str
    requests: list[Request]
