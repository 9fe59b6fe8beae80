"""How to read a log. These are the reading flags of every command that takes one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Records = Literal["requests", "conversations"]
Files = Literal["one-log", "separate"]
ROUGH_TOKENIZER = "<rough>"  # names no model: lengths are only estimated


@dataclass(frozen=True)
class Reading:
    """None leaves a choice to the evidence in the log."""

    tokenizer: str | None = None  # a hub name or a folder; by default the model's
    chat_template: Path | str | None = None  # a Jinja file
    fields: Mapping[str, str] = field(default_factory=dict)  # a path for each role
    records: Records | None = None
    sessions: int | None = None  # conversations open at once, where they share no clock
    files: Files | None = None
    skip_bad: bool = False
    block_size: int | None = None
    requests: int | None = None  # the first so many; for a workload, how many to make
    seed: int = 7  # for a workload
    by: Sequence[str] = ()  # the fields to group results by
    keep_text: bool = False  # on each request; the commands that need it set this themselves
