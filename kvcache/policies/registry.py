"""Find a policy, and its settings, by the way that a user names it."""

import ast
import importlib
import inspect
import re
import runpy
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Literal, TypeAlias

from kvcache.errors import InputError
from kvcache.policies.adaptive.policy import Adaptive
from kvcache.policies.classic import PagedFifo, PagedLfu, PagedLru
from kvcache.policies.copies import AllBoundaries, CopyPolicy, LongestBoundary, NoCache
from kvcache.policies.paged import PagedPolicy
from kvcache.policies.s3fifo import PagedS3Fifo

POLICIES: dict[str, type] = {
    "none": NoCache,
    "all": AllBoundaries,
    "longest": LongestBoundary,
    "paged-lru": PagedLru,
    "paged-fifo": PagedFifo,
    "paged-lfu": PagedLfu,
    "paged-s3fifo": PagedS3Fifo,
    "adaptive": Adaptive,
}
PAGED_POLICIES = tuple(name for name, kind in POLICIES.items() if issubclass(kind, PagedPolicy))
DEFAULT_POLICY = "adaptive"

# A name, `file.py:Class` or `module:Class`, each with any `:setting=value` after it; or a class,
# alone or in a `partial` that holds its settings.
PolicyReference: TypeAlias = "str | type | partial[PagedPolicy]"
Stores: TypeAlias = Literal["nothing", "checkpoints", "pages"]  # as run archives name them
_SETTING = re.compile(r"(.*):([A-Za-z_]\w*)=([^:]*)")


@dataclass(frozen=True)
class Policy:
    kind: type
    settings: Mapping[str, object] = field(default_factory=dict)
    file: Path | None = None  # a user's file that defines it

    @property
    def stores(self) -> Stores:
        if issubclass(self.kind, PagedPolicy):
            return "pages"
        return "checkpoints" if issubclass(self.kind, CopyPolicy) else "nothing"


def canonical_name(name: str) -> str:
    """`lru` is short for `paged-lru`, and a built-in name may be in any letter case."""
    head, colon, settings = name.partition(":")
    for known in (head.lower(), f"paged-{head.lower()}"):
        if known in POLICIES and (not colon or "=" in settings.partition(":")[0]):
            return known + colon + settings
    return name


def find_policy(reference: PolicyReference) -> Policy:
    kind: object = reference
    settings: dict[str, object] = {}
    file = None
    if isinstance(reference, partial):
        kind, settings = reference.func, reference.keywords
    elif isinstance(reference, str):
        name = canonical_name(reference)
        while found := _SETTING.fullmatch(name):
            name, settings[found[2]] = found[1], _value(found[3])
        source, _, attribute = name.rpartition(":")
        file = Path(source).resolve() if source.endswith(".py") else None
        kind = _load(file or source, attribute) if source else POLICIES.get(name)
    if not (isinstance(kind, type) and issubclass(kind, (NoCache, CopyPolicy, PagedPolicy))):
        raise InputError(
            f"unknown policy {reference!r}; the known ones are {', '.join(POLICIES)}, "
            "or file.py:Class for a subclass of PagedPolicy"
        )
    _check_settings(kind, settings)
    return Policy(kind, settings, file)


def _value(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return {"true": True, "false": False}.get(text.lower(), text)


def _check_settings(kind: type, settings: Mapping[str, object]) -> None:
    # The first two are the budget and the stride.
    paged = issubclass(kind, PagedPolicy)
    parameters = list(inspect.signature(kind).parameters.values())[2:] if paged else []
    named = {each.name: each for each in parameters if each.kind < each.VAR_KEYWORD}
    for name, value in settings.items():
        if name not in named and len(named) == len(parameters):
            known = f"it has {', '.join(named)}" if named else "it has none"
            raise InputError(f"the policy {kind.__name__} has no setting {name!r}; {known}")
        numeric = name in named and named[name].annotation in (int, float, "int", "float")
        if numeric and isinstance(value, str):
            raise InputError(f"{kind.__name__}'s setting {name} takes a number, not {value!r}")
    for name, each in named.items():
        if each.default is each.empty and each.kind != each.VAR_POSITIONAL and name not in settings:
            raise InputError(f"the policy {kind.__name__} needs a setting: add :{name}=VALUE")


def _load(source: Path | str, attribute: str) -> object:
    try:
        if isinstance(source, Path):
            names = _run_file(source)
        else:
            names = vars(importlib.import_module(source))
    except (OSError, ImportError, SyntaxError, ValueError) as error:
        raise InputError(f"can't load the policy {attribute!r} of {source}: {error}") from error
    if attribute not in names:
        raise InputError(f"can't load a policy: {source} defines no {attribute!r}")
    return names[attribute]


@cache
def _run_file(path: Path) -> dict[str, object]:
    """The file can import its neighbours, as a script can."""
    folder, loaded = str(path.parent), set(sys.modules)
    importable_before = folder in sys.path
    sys.path.insert(0, folder)
    try:
        return runpy.run_path(str(path))
    finally:
        sys.path.remove(folder)
        if not importable_before:
            sys.path.append(folder)  # for imports inside its methods, and shadowing nothing
        # Another policy's folder may hold other files of the same names.
        for name in set(sys.modules) - loaded:
            if Path(getattr(sys.modules[name], "__file__", None) or "/").parent == path.parent:
                del sys.modules[name]
