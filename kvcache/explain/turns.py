"""Find each request's turn before, and the opening messages that precede its conversation."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from kvcache.traces.text.chat import Chat, Message

_FEW_SHOT_USES = 4
_DISTINCTIVE_CHARACTERS = 20


@dataclass(frozen=True)
class TurnBefore:
    number: int  # of that request
    ends_at: int  # where its last message stands in this request's messages


def system_count(chat: Chat) -> int:
    """Of the system messages that the chat starts with."""
    roles = (message["role"] for message in chat.messages)
    return next((at for at, role in enumerate(roles) if role != "system"), len(chat.messages))


def chain_of(messages: list[Message]) -> list[int]:
    """For each message, a hash of its text and of all before it."""
    chain, so_far = [], 0
    for message in messages:
        so_far = hash((so_far, message["role"], message["content"]))
        chain.append(so_far)
    return chain


def turns_before(chats: list[Chat], scopes: list[str]) -> list[TurnBefore | None]:
    """The turn before is known by all its messages, or else by its last two inputs, or its last."""
    last_inputs = Counter(chat.messages[-1]["content"] for chat in chats)
    known: dict[tuple[str, int], int] = {}
    found: list[TurnBefore | None] = []
    for number, (chat, scope) in enumerate(zip(chats, scopes, strict=True)):
        messages, first = chat.messages, system_count(chat)
        whole, bare = chain_of(messages), chain_of(messages[first:])
        inputs = [at for at in range(first, len(messages)) if messages[at]["role"] != "assistant"]
        own = None
        for position in reversed(range(len(inputs))):
            at = inputs[position]
            is_last = at == len(messages) - 1
            if not is_last and messages[at + 1]["role"] != "assistant":
                continue
            text = messages[at]["content"]
            hashes = [whole[at], bare[at - first]]
            if position:
                hashes.append(hash((messages[inputs[position - 1]]["content"], text)))
            if last_inputs[text] == 1 and len(text) >= _DISTINCTIVE_CHARACTERS:
                hashes.append(hash(text))
            keys = [(scope, each) for each in hashes]
            if is_last:
                new = dict.fromkeys(keys, number)
            elif earlier := [known[key] for key in keys if key in known]:
                own = TurnBefore(earlier[0], at)
                break
        if inputs and inputs[-1] == len(messages) - 1:
            known |= new
        found.append(own)
    return found


def opening_lengths(chats: list[Chat]) -> list[int]:
    """The messages before the model first speaks, and any examples that many requests share."""
    chains = [chain_of(chat.messages[system_count(chat) :]) for chat in chats]
    followers: defaultdict[int, set[int]] = defaultdict(set)
    for chain in chains:
        for before, after in pairwise(chain):
            followers[before].add(after)
    lengths = []
    for chat, chain in zip(chats, chains, strict=True):
        first = len(chat.messages) - len(chain)
        answers = [at for at, each in enumerate(chat.messages) if each["role"] == "assistant"]
        stops = [*answers, len(chat.messages)]
        shared = [
            position
            for position, at in enumerate(answers)
            if len(followers[chain[at - first]]) >= _FEW_SHOT_USES
        ]
        lengths.append(stops[shared[-1] + 1 if shared else 0])
    return lengths
