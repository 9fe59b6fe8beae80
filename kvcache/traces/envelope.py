"""Find a request's body inside whatever a gateway, a batch file or a capture put around it."""

from collections.abc import Iterator
from dataclasses import dataclass

from kvcache.traces.record import Json, Record, looks_like_json
from kvcache.traces.roles import Columns, GivenFields, columns_of

_MAX_DEPTH = 5
# Text in these is JSON, so a fault in it is damage. Other objects are searched too.
_WRAPPERS = ("proxy_server_request", "request", "request_body", "body", "params", "payload", "text")
_ANSWERS = ("response", "response_body", "output", "choices", "usage", "result", "headers")
# These hold more of the request's own fields.
_EXTRAS = (
    "extra_body",
    "model_parameters",
    "optional_params",
    "sampling_params",
    "metadata",
    "agent_context",
)
_OTHER_PROMPTS = ("requests", "input_sequence_hashes")


@dataclass(slots=True)
class Layer:
    record: Record
    columns: Columns


@dataclass(slots=True)
class Envelope:
    body: Record
    prompt_field: str
    layers: list[Layer]  # where to look for anything else, the most trusted first
    wrapped: bool

    def holder(self, *names: str) -> Record | None:
        """The first layer that has any of these fields."""
        return next((each.record for each in self.layers if each.record.first(*names)), None)

    def get(self, name: str) -> Json:
        holder = self.holder(name)
        return holder and holder.fields[name]


def unpack_lists(record: Record) -> Iterator[Record] | None:
    """The entries of an HTTP archive, or of an export such as {"data": [...]}."""
    holder = (
        record.nested("log", log) if isinstance(log := record.fields.get("log"), dict) else record
    )
    for name in ("entries", "data", "logs", "rows", "results"):
        items = holder.fields.get(name)
        if isinstance(items, list) and items and isinstance(items[0], dict):
            return holder.records(name)
    return None


def _prompt_field(record: Record, columns: Columns) -> str | None:
    """A count named `tokens` or `input`, or LiteLLM's `messages: {}`, is no prompt."""
    empty = None
    for name in columns.prompt or _OTHER_PROMPTS:
        value = record.fields.get(name)
        if name == "hash_ids" and value is not None:
            return name
        if isinstance(value, list) or (
            isinstance(value, str) and name not in _OTHER_PROMPTS and value != "{}"
        ):
            if name == "input" and isinstance(value, str) and _is_wrapped_text(value):
                continue
            if name == "conversation" and isinstance(value, str) and not looks_like_json(value):
                continue
            if value:
                return name
            empty = empty or name
    return empty


def _is_wrapped_text(value: str) -> bool:
    return looks_like_json(value) and '"messages"' in value and value.rstrip().endswith("}")


def _layer(record: Record) -> Layer:
    return Layer(record, columns_of(tuple(record.fields)))


def _search(layer: Layer, depth: int) -> tuple[str, list[Layer]] | None:
    """The prompt's field, and the objects from the one that has it outwards."""
    record, fields = layer.record, layer.record.fields
    own = _prompt_field(record, layer.columns)
    # LiteLLM keeps a shortened copy beside the whole request.
    if own and fields[own] and not fields.get("proxy_server_request"):
        return own, [layer]
    names = [name for name in _WRAPPERS if name in fields]
    names += [name for name in fields if name not in _WRAPPERS and name not in _ANSWERS]
    for name in names if depth < _MAX_DEPTH else ():
        value = fields[name]
        if isinstance(value, str) and (name in _WRAPPERS or _is_wrapped_text(value)):
            value = record.decoded(name) if value.lstrip().startswith("{") else None
        if isinstance(value, dict) and value:
            found = _search(_layer(record.nested(name, value)), depth + 1)
            if found:
                return found[0], [*found[1], layer]
    return (own, [layer]) if own else None


def open_envelope(record: Record, given: GivenFields) -> Envelope | None:
    """None if the record has no prompt of any known shape."""
    outer = _layer(record)
    own = [_layer(given.values_in(record))] if given.paths else []
    if not (found := _search(own[0] if given.names_prompt else outer, 0)):
        return None
    field, layers = found
    body, wrapped = layers[0].record, len(layers) > 1
    if given.names_prompt:
        # The prompt's siblings, such as its tools, still count.
        for role in given.paths.keys() & {field, "body"}:
            parent = given.paths[role].rpartition(".")[0]
            if parent and isinstance(siblings := record.at(parent), dict):
                layers.append(_layer(record.nested(parent, siblings)))
        layers.append(outer)
    if field != "hash_ids" or wrapped:
        for layer in layers:  # which grows, so that an extra's extras are found too
            for name in _EXTRAS:
                if isinstance(value := layer.record.fields.get(name), dict):
                    layers.append(_layer(layer.record.nested(name, value)))
    return Envelope(body, field, own + layers, wrapped)
