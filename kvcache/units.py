"""Sizes as people write them, and other people's text made safe to print."""

import re
from fractions import Fraction

from kvcache.errors import InputError

_BINARY_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_DECIMAL_UNITS = ("B", "KB", "MB", "GB", "TB", "PB")
_UNIT_BYTES = {
    unit.lower(): base**power
    for base, units in ((1024, _BINARY_UNITS), (1000, _DECIMAL_UNITS))
    for power, unit in enumerate(units)
}


def parse_size(text: str) -> int:
    found = re.fullmatch(r"\s*(\d{1,19}(?:\.\d{1,19})?)\s*([a-z]*)\s*", text.lower())
    if not found or (found[2] or "b") not in _UNIT_BYTES:
        raise InputError(f"{text!r} is not a size: give bytes, or a unit as in 16KiB or 1.5GB")
    return int(Fraction(found[1]) * _UNIT_BYTES[found[2] or "b"])


def format_size(size_bytes: float) -> str:
    power = min(max(int(size_bytes).bit_length() - 1, 0) // 10, len(_BINARY_UNITS) - 1)
    return f"{size_bytes / 1024**power:.4g} {_BINARY_UNITS[power]}"


def format_time(time_ns: float) -> str:
    for unit, unit_ns in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if time_ns >= 0.9995 * unit_ns:
            return f"{time_ns / unit_ns:.3g} {unit}"
    return f"{time_ns:.0f} ns"


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
