"""A log's times, as ISO text or as numbers, in seconds."""

import re
from datetime import UTC, datetime

from kvcache.traces.record import Record

_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_UNIT_IN_NAME = re.compile(r".*(?:_(s|ms|us|ns)|stamp(ms|us|ns))")
_NUMBER = re.compile(r"\s*-?\d{1,20}(\.\d+)?([eE][+-]?\d{1,2})?\s*")
# From 2001 on, a count of seconds since 1970 is at least this. Each unit has its own range.
_EPOCH_S = 10**9
_LAST_EPOCH_S = 10**11


class Clock:
    """The first record settles whether the log has times, and whether they are dates."""

    def __init__(self) -> None:
        self.timed: bool | None = None
        self.dated = False
        self.note = "The log has no times, so its requests are served in file order."
        self._units_a_second = 1

    def seconds(self, record: Record, field: str | None, usual_unit: str | None) -> float | None:
        """`usual_unit` is the format's own, if it has one."""
        if (field is not None) is not self.timed and self.timed is not None:
            record.fail(
                field or "",
                "some records have a time and some don't, so the order is unclear. "
                "To use file order, give --field arrival=none",
            )
        if field is None:
            self.timed = False
            return None
        value = record.fields[field]
        if type(value) is not int or abs(value) > 2**70:
            if isinstance(value, datetime) or (type(value) is str and not _NUMBER.fullmatch(value)):
                value = _from_date(record, field)
                if self.timed is None:
                    self.timed = self.dated = True
                    self.note = ""
                if not self.dated:
                    record.reject(field, "a plain number, as in the records before it")
                return value
            value = float(value) if type(value) is str else record.number(field)
        if self.timed is None:
            self._settle(field, value, usual_unit)
        if not self.dated:
            return float(value / self._units_a_second)
        for units_a_second in _A_SECOND.values():
            if _EPOCH_S / 2 <= value / units_a_second < _LAST_EPOCH_S:
                return float(value / units_a_second)
        record.reject(field, "a date or a time since 1970, as in the records before it")

    def _settle(self, field: str, value: float, usual_unit: str | None) -> None:
        self.timed, self.dated, self.note = True, value >= _EPOCH_S, ""
        named = _UNIT_IN_NAME.fullmatch(field)
        unit = named and (named[1] or named[2])
        if unit and value / _A_SECOND[unit] < _EPOCH_S:
            self.dated = False
        if not (self.dated or unit or usual_unit):
            self.note = (
                f"The numbers in {field} are taken as arrival times in seconds. "
                f"If they are milliseconds, give --field arrival_ms={field}."
            )
        self._units_a_second = _A_SECOND[unit or usual_unit or "s"]


def _from_date(record: Record, field: str) -> float:
    """A date with no zone is in UTC."""
    value = record.fields[field]
    try:
        if not isinstance(value, datetime):
            value = datetime.fromisoformat(value.strip().upper().removesuffix(" UTC"))
        return float((value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp())
    except (ValueError, OverflowError):
        record.reject(field, "a number, or an ISO time such as 2026-03-01T09:00:00Z")
