"""Tools whose order, keys, wording or selection changes between requests."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from kvcache.explain.results import Kind
from kvcache.explain.suspects import Suspect, as_json
from kvcache.explain.values import differing_part, with_values_last
from kvcache.traces.record import Json
from kvcache.traces.text.chat import Chat

# Sending every tool each time makes sense only for a modest set that requests mostly draw on.
_MOST_TOOLS, _LEAST_MEAN_SHARE = 128, 0.15
_LEAST_WORDINGS, _MOST_VALUE_CHARACTERS = 3, 80


@dataclass(frozen=True)
class _Tool:
    name: str
    written: str
    meaning: str  # whatever the order of its keys


def _name(tool: Json) -> str:
    holder = tool.get("function", tool) if isinstance(tool, dict) else {}
    return str(holder.get("name", holder.get("type"))) if isinstance(holder, dict) else ""


class _Catalogue:
    """Every tool of the log, in the order that they were first seen."""

    def __init__(self, chats: list[Chat]) -> None:
        self._by_text: dict[str, _Tool] = {}
        self._by_list: dict[int, tuple[list[Json], list[_Tool]]] = {}
        self.first_form: dict[str, Json] = {}
        uses = Counter(tool.name for chat in chats for tool in self.of(chat))
        self._ranks = {name: at for at, (name, _) in enumerate(uses.most_common())}

    def of(self, chat: Chat) -> list[_Tool]:
        if id(chat.tools) not in self._by_list:  # it keeps the list, so that the id stays its own
            self._by_list[id(chat.tools)] = chat.tools, list(map(self._tool, chat.tools))
        _, tools = self._by_list[id(chat.tools)]
        return tools

    def _tool(self, tool: Json) -> _Tool:
        if (written := as_json(tool)) not in self._by_text:
            self._by_text[written] = _Tool(_name(tool), written, as_json(tool, sort_keys=True))
            self.first_form.setdefault(self._by_text[written].meaning, tool)
        return self._by_text[written]

    def in_order(self, chat: Chat) -> list[Json]:
        """The most used first, so that differing selections share as much as they can."""
        ranks = [self._ranks[tool.name] for tool in self.of(chat)]
        return [chat.tools[at] for at in sorted(range(len(ranks)), key=ranks.__getitem__)]

    def in_first_form(self, chat: Chat) -> list[Json]:
        return [self.first_form[tool.meaning] for tool in self.of(chat)]


def _with_tools(
    tools_of: Callable[[Chat], list[Json]], numbers: set[int], chats: list[Chat]
) -> list[Chat]:
    return [
        replace(chat, tools=tools_of(chat)) if at in numbers else chat
        for at, chat in enumerate(chats)
    ]


def _suspect(kind: Kind, where: str, cause: str, tools_of: Callable[[Chat], list[Json]]) -> Suspect:
    requests: set[int] = set()
    return Suspect(kind, where, cause, partial(_with_tools, tools_of, requests), requests)


def _names(tools: list[_Tool]) -> str:
    return ", ".join(tool.name for tool in tools)


def tool_suspects(chats: list[Chat]) -> list[Suspect]:
    catalogue = _Catalogue(chats)
    families = _families([catalogue.of(chat) for chat in chats])
    suspects = [
        *_changing_wording(catalogue, chats),
        _key_order(catalogue, chats),
        _selection(catalogue, chats, families),
        _order(catalogue, chats, families),
    ]
    return [each for each in suspects if each.requests]


def _families(lists: list[list[_Tool]]) -> list[list[int]]:
    """The numbers of requests that are linked by the names of their tools."""
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while leaders.setdefault(name, name) != name:
            leaders[name] = leaders[leaders[name]]
            name = leaders[name]
        return name

    for tools in lists:
        for tool in tools[1:]:
            leaders[leader(tool.name)] = leader(tools[0].name)
    families = defaultdict(list)
    for number, tools in enumerate(lists):
        if tools:
            families[leader(tools[0].name)].append(number)
    return list(families.values())


def _order(catalogue: _Catalogue, chats: list[Chat], families: list[list[int]]) -> Suspect:
    suspect = _suspect(
        "tool-order",
        "the order of tools",
        "The same tools come in a changing order.",
        catalogue.in_order,
    )
    for family in families:
        first_orders: dict[tuple[str, str], list[_Tool]] = {}
        for number in family:
            tools = catalogue.of(chats[number])
            pairs = [(one.name, other.name) for one, other in pairwise(tools)]
            swapped = [first_orders[b, a] for a, b in pairs if a != b and (b, a) in first_orders]
            same_set = first_orders.setdefault(
                (_names(sorted(tools, key=lambda tool: tool.name)), ""), tools
            )
            if swapped or _names(same_set) != _names(tools):
                if family[0] not in suspect.requests:
                    suspect.requests.update(family)
                suspect.show(_names(swapped[0] if swapped else same_set), _names(tools))
            first_orders |= dict.fromkeys(pairs, tools)
    return suspect


def _key_order(catalogue: _Catalogue, chats: list[Chat]) -> Suspect:
    suspect = _suspect(
        "tool-key-order",
        "",
        "The keys inside a tool's definition come in a changing order.",
        catalogue.in_first_form,
    )
    first: dict[str, str] = {}
    names: dict[str, None] = {}
    for number, chat in enumerate(chats):
        for tool in catalogue.of(chat):
            if first.setdefault(tool.meaning, tool.written) != tool.written:
                suspect.requests.add(number)
                suspect.show(first[tool.meaning], tool.written)
                names[tool.name] = None
    suspect.where = f"the keys inside tools: {', '.join(list(names)[:3])}"
    return suspect


def _selection(catalogue: _Catalogue, chats: list[Chat], families: list[list[int]]) -> Suspect:
    whole_sets: dict[str, dict[str, Json]] = {}  # by the name of any member

    def whole_set(chat: Chat) -> list[Json]:
        tools = catalogue.of(chat)
        own = dict(zip((tool.name for tool in tools), chat.tools, strict=True))
        return list((whole_sets[tools[0].name] | own).values())

    suspect = _suspect(
        "tool-set", "the set of tools", "The set of tools changes between requests.", whole_set
    )
    for family in families:
        lists = [catalogue.of(chats[number]) for number in family]
        selections = {frozenset(tool.name for tool in tools): tools for tools in lists}
        every = {tool.name: tool.meaning for tools in lists for tool in tools}
        mean_share = sum(map(len, selections)) / len(selections) / len(every)
        if len(selections) > 1 and len(every) <= _MOST_TOOLS and mean_share >= _LEAST_MEAN_SHARE:
            forms = {name: catalogue.first_form[meaning] for name, meaning in every.items()}
            whole_sets |= dict.fromkeys(every, forms)
            suspect.requests.update(family)
            first, *others = list(selections.values())[:4]
            for other in others:
                suspect.show(
                    *(_names(sorted(each, key=lambda tool: tool.name)) for each in (first, other))
                )
    return suspect


def _changing_wording(catalogue: _Catalogue, chats: list[Chat]) -> list[Suspect]:
    """A value inside a tool's definition, such as today's date."""
    wordings = defaultdict(list)
    for meaning, form in catalogue.first_form.items():
        wordings[_name(form)].append(meaning)
    values: dict[str, str] = {}  # by a tool's meaning
    first: dict[str, str] = {}  # by its name
    for name, meanings in wordings.items():
        parts = differing_part(meanings) if len(meanings) >= _LEAST_WORDINGS else []
        if (
            parts
            and max(map(len, parts)) <= _MOST_VALUE_CHARACTERS
            and not any('"' in each for each in parts)
        ):
            values |= dict(zip(meanings, parts, strict=True))
            first[name] = meanings[0]

    def mend(chats: list[Chat]) -> list[Chat]:
        moved, fixed = [], []
        for chat in chats:
            tools = catalogue.of(chat)
            moved.append([values[tool.meaning] for tool in tools if tool.meaning in values])
            forms = [
                catalogue.first_form[first[tool.name]] if tool.meaning in values else form
                for tool, form in zip(tools, chat.tools, strict=True)
            ]
            fixed.append(replace(chat, tools=forms) if moved[-1] else chat)
        return with_values_last(fixed, moved)

    where = f"the definitions of tools: {', '.join(list(first)[:3])}"
    suspect = Suspect("changing-value", where, "A value inside a tool's definition changes.", mend)
    for number, chat in enumerate(chats if values else ()):
        for tool in catalogue.of(chat):
            if tool.meaning in values:
                suspect.requests.add(number)
                suspect.show(first[tool.name], tool.meaning)
    return [suspect]
