"""What to do about each kind of finding."""

from dataclasses import dataclass

from kvcache.explain.results import Kind

_REORDERS = "This may change what the model says, since it reads the prompt in another order."
_LENGTHENS = "Prompts get longer, and this may change what the model says."


@dataclass(frozen=True)
class Advice:
    fix: str
    caution: str | None = None


ADVICE: dict[Kind, Advice] = {
    "changing-value": Advice("Move the value to the end of the prompt.", _REORDERS),
    "question-first": Advice("Put the shared text first, and the question last.", _REORDERS),
    "document-order": Advice(
        "Sort the documents in one fixed order, with the most used first.", _REORDERS
    ),
    "tool-order": Advice("List the tools in one fixed order, with the most used first.", _REORDERS),
    "tool-key-order": Advice("Write each tool's keys in one fixed order."),
    "tool-set": Advice(
        "Send the whole set of tools every time, and limit the choice with tool_choice.", _LENGTHENS
    ),
    "dropped-reasoning": Advice(
        "Keep earlier reasoning in the history. Some templates have a setting for that.", _LENGTHENS
    ),
    "trimmed-history": Advice(
        "Keep the whole history. Where it must be cut, cut it rarely and by a lot.", _LENGTHENS
    ),
    "reserialised-tool-calls": Advice("Send each tool call back exactly as the model wrote it."),
    "rewritten-history": Advice(
        "Add to the history, and leave earlier messages as they were.", _LENGTHENS
    ),
    "split-scopes": Advice(
        "There is nothing to mend. A salt keeps users from probing each other's prompts, and "
        "models can't share KV. The figure is only what this separation costs."
    ),
}
