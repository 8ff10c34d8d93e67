"""Reading a launch line that is given as one string, as `compare` takes them."""

import re
from collections.abc import Sequence
from typing import Any

from ..core.errors import UsageError
from .request import ScriptRequest, split_line

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_FOR_A_SHELL = re.compile(r"[;&|<>$`*~]")


def request_for(line: str | Sequence[object], **options: Any) -> ScriptRequest:
    """A line that starts with a Python file is run as torchrun would. Any other is a command."""
    words = split_line("A line", line) if isinstance(line, str) else list(map(str, line))
    if not words:
        raise UsageError("A line is empty. Give each line as you would type it, in quotes.")
    if words[0].endswith(".py"):
        return ScriptRequest.of(words[0], words[1:], **options)
    if isinstance(line, str) and (_ASSIGNMENT.match(words[0]) or _FOR_A_SHELL.search(line)):
        words = ["bash", "-c", line]
    return ScriptRequest.of(words[0], words[1:], command=True, **options)
