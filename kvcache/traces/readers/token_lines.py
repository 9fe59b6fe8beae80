"""Our own format: one {"scope": "tenant-a", "tokens": [1, 2, 3]} a line."""

from collections.abc import Iterator

import numpy as np

from kvcache.errors import InputError
from kvcache.tokens import INT64, encode
from kvcache.traces.readers.reader import Reader, Row
from kvcache.traces.readers.source import Record


class TokenLines(Reader):
    format = "scope and tokens"

    def rows(self, record: Record) -> Iterator[Row]:
        listed = record.items("tokens")
        try:
            tokens = np.frombuffer(encode(listed, 2**63), INT64)
        except InputError as error:
            record.fail("tokens", str(error))
        yield Row(self.timestamp(record), record.text("scope"), tokens, len(tokens))
