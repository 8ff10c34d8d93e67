"""Opening results that have sentences but no kinds, as the first release wrote them.

The phrases below are that release's. They never change, whatever today's reports say.
"""

import re
from typing import Any

from .results import IN_PLACE, Note

_NOTES = {
    "On a CPU, ": Note.REDUCED_DEPTH,
    "allowance is wider": Note.WIDER_TOLERANCE,
}
_STATES = {"was still running": "running", "had finished": "finished"}


def note_kinds(notes: list[str]) -> list[Note | None]:
    """Recognise the kinds of note that the site's tables need. Any other note gives None."""
    return [next((k for phrase, k in _NOTES.items() if phrase in note), None) for note in notes]


def checkpoint_loads(sentence: str) -> bool | None:
    return sentence.startswith("loads") if sentence else None


def upgrade_result(data: dict[str, Any]) -> dict[str, Any]:
    """Fill in the fields that an older result file lacks, from the sentences that it has."""
    data.setdefault("note_kinds", note_kinds(data.get("notes", [])))
    for facts in data.get("ranks", []):
        facts.setdefault("checkpoint_loads", checkpoint_loads(facts.get("checkpoint", "")))
    for failure in data.get("failures", []):
        raised = re.match(r"(\w+):", failure["summary"])
        failure.setdefault("state", _STATES.get(failure["summary"], "failed"))
        failure.setdefault("exception", raised[1] if raised else None)
    return upgrade_files(data)


def upgrade_files(data: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the `files` field, which is the same in a result and in advice."""
    if files := data.get("files"):  # Those checks left the new files where the script made them.
        files.setdefault("kept_in", IN_PLACE)
    return data
