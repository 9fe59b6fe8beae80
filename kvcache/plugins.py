"""Find a class, and its settings, by the way that a user names it.

That is a known name, `file.py:Class` or `module:Class`, each with any `:setting=value` after it;
or a class, alone or in a `partial` that holds its settings.
"""

import ast
import importlib
import inspect
import re
import runpy
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from kvcache.errors import InputError

_SETTING = re.compile(r"(.*):([A-Za-z_]\w*)=([^:]*)")


@dataclass(frozen=True)
class Plugin:
    kind: type
    settings: Mapping[str, object]
    file: Path | None  # a user's file that defines it


def find_plugin(
    reference: object,
    what: str,
    known: Mapping[str, type],
    bases: tuple[type, ...],
    fixed_arguments: int,
) -> Plugin:
    """A user's own derives from the first base. Its settings follow the fixed arguments."""
    kind, file = reference, None
    settings: dict[str, object] = {}
    if isinstance(reference, partial):
        kind, settings = reference.func, reference.keywords
    elif isinstance(name := reference, str):
        while found := _SETTING.fullmatch(name):
            name, settings[found[2]] = found[1], _value(found[3])
        source, _, attribute = name.rpartition(":")
        file = Path(source).resolve() if source.endswith(".py") else None
        kind = _load(file or source, attribute) if source else known.get(name.lower())
    if not (isinstance(kind, type) and issubclass(kind, bases)):
        raise InputError(
            f"unknown {what} {reference!r}; the known ones are {', '.join(known)}, "
            f"or file.py:Class for a subclass of {bases[0].__name__}"
        )
    if inspect.isabstract(kind):
        raise InputError(
            f"the {what} {kind.__name__} lacks a method that {bases[0].__name__} needs"
        )
    _check_settings(kind, settings, fixed_arguments)
    return Plugin(kind, settings, file)


def _value(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return {"true": True, "false": False}.get(text.lower(), text)


def _check_settings(kind: type, settings: Mapping[str, object], fixed_arguments: int) -> None:
    has_own = inspect.isfunction(inspect.getattr_static(kind, "__init__"))
    parameters = (
        list(inspect.signature(kind).parameters.values())[fixed_arguments:] if has_own else []
    )
    named = {each.name: each for each in parameters if each.kind < each.VAR_KEYWORD}
    for name, value in settings.items():
        if name not in named and len(named) == len(parameters):
            known = f"it has {', '.join(named)}" if named else "it has none"
            raise InputError(f"{kind.__name__} has no setting {name!r}; {known}")
        numeric = name in named and named[name].annotation in (int, float, "int", "float")
        if numeric and isinstance(value, str):
            raise InputError(f"{kind.__name__}'s setting {name} takes a number, not {value!r}")
    for name, each in named.items():
        if each.default is each.empty and each.kind != each.VAR_POSITIONAL and name not in settings:
            raise InputError(f"{kind.__name__} needs a setting: add :{name}=VALUE")


def _load(source: Path | str, attribute: str) -> object:
    try:
        if isinstance(source, Path):
            names = _run_file(source)
        else:
            names = vars(importlib.import_module(source))
    except (OSError, ImportError, SyntaxError, ValueError) as error:
        raise InputError(f"can't load {attribute!r} of {source}: {error}") from error
    if attribute not in names:
        raise InputError(f"{source} defines no {attribute!r}")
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
        # Another such folder may hold other files of the same names.
        for name in set(sys.modules) - loaded:
            if Path(getattr(sys.modules[name], "__file__", None) or "/").parent == path.parent:
                del sys.modules[name]
