"""Check a prompt, and encode it as the bytes that the indexes compare exactly."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from hashlib import shake_128
from numbers import Integral
from operator import countOf
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvcache.errors import InputError

Tokens: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
TokenIds: TypeAlias = NDArray[np.int64]

TOKEN_BYTES = PAGE_NAME_BYTES = 8
INT64 = np.dtype(np.int64)
_UINT64 = np.dtype(np.uint64)
_GOLDEN, _HALF_WORD = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


@lru_cache(maxsize=1024)
def _layout(count: int) -> struct.Struct:
    return struct.Struct(f"{count}q")


def pack(ids: Sequence[int]) -> bytes:
    return _layout(len(ids)).pack(*ids)


def encode(tokens: Tokens, vocab: int) -> bytes:
    """Return the prompt as int64 bytes, or raise an error that names the bad token."""
    key = b""
    if isinstance(tokens, (list, tuple)):
        count = len(tokens)
        if countOf(map(type, tokens), int) == count or all(map(_is_integer, tokens)):
            try:
                key = _layout(count).pack(*tokens)
            except struct.error:
                raise InputError(_fault(tokens, vocab)) from None
    elif isinstance(tokens, np.ndarray) and tokens.ndim == 1 and tokens.dtype.kind in "iu":
        key = tokens.astype(INT64, copy=False).tobytes()
    if key:
        # Read as unsigned, a negative token is huge, so one scan checks both ends of the range.
        unsigned = np.frombuffer(key, _UINT64)
        if unsigned.item(unsigned.argmax()) < vocab:
            return key
    raise InputError(_fault(tokens, vocab))


def compact(tokens: Tokens) -> NDArray[np.integer[Any]]:
    """Checked, and in the narrowest type that holds them, since a log's tokens fill the memory."""
    ids = np.frombuffer(encode(tokens, 2**63), INT64)
    largest = ids.item(ids.argmax())
    return ids if largest >> 32 else ids.astype(np.min_scalar_type(largest))


def page_names(pages: TokenIds, mix: bool = True) -> bytes:
    """A 64-bit hash for each row of tokens. It is for counting hits, and never for serving KV.

    Without `mix` it takes a third of the time, but ids that differ only in high bits may collide.
    """
    words = _mixed(pages.view(_UINT64)) if mix else pages.view(_UINT64)
    return bytes(words.dot(_multipliers(pages.shape[1])).tobytes())


def chained(ids: TokenIds) -> NDArray[np.uint64]:
    """For each id, a hash of it and of all before it."""
    words = _mixed(ids.view(_UINT64))
    words += np.arange(len(ids), dtype=_UINT64)
    return _mixed(words).cumsum()


def _mixed(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    words = words * _GOLDEN
    words ^= words >> _HALF_WORD
    return words


@lru_cache(maxsize=16)
def _multipliers(count: int) -> NDArray[np.uint64]:
    """Odd and unrelated. The powers of one number would collide on Thue-Morse sequences."""
    return np.frombuffer(shake_128().digest(8 * count), _UINT64) | np.uint64(1)


def equal_pages(stored: bytes, key: bytes, offset: int, most: int, page_bytes: int) -> int:
    """How many pages `key` has in common with `stored` from `offset` on, given that one is."""
    equal = 1
    # A growing conversation usually differs in the last page alone, so bisect from there.
    probe = most - 1 if most > 2 else most
    while equal < most:
        begin = equal * page_bytes
        if key.startswith(stored[begin : probe * page_bytes], offset + begin):
            equal = probe
        else:
            most = probe - 1
        probe = (equal + most + 1) // 2
    return equal


def _is_integer(token: object) -> bool:
    return isinstance(token, Integral) and not isinstance(token, bool)


def _fault(tokens: object, vocab: int) -> str:
    if not isinstance(tokens, (list, tuple, np.ndarray)):
        return f"tokens must be a list, tuple or 1-D integer array, not {type(tokens).__name__}"
    if isinstance(tokens, np.ndarray) and tokens.ndim != 1:
        return f"tokens must be a 1-D array, not one of shape {tokens.shape}"
    if len(tokens) == 0:
        return "tokens must not be empty"
    if isinstance(tokens, np.ndarray) and tokens.dtype.kind not in "iu":
        return f"tokens must be integers, not an array of {tokens.dtype}"
    position, token = next(
        (position, token)
        for position, token in enumerate(tokens)
        if not (_is_integer(token) and 0 <= token < vocab)
    )
    if _is_integer(token):
        return f"tokens[{position}] is {token}, out of range: the vocabulary is 0 to {vocab - 1}"
    return f"tokens must be integers, but tokens[{position}] is {token!r}"
