"""If the script is started again on the files that it saved, does it carry on where it was?"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ...core.formats.results import Note, Question, Remark, WarningKind
from ...core.recording import Event, Recording
from ...core.system.paths import portable
from ...core.training import SavedFile
from ...instrument.changes import TakeSnapshots, WatchTraining
from ...judge.resuming import compare_rank
from ...report.sentences import resuming as wording
from ...report.sentences.verdict import count, some, what_happened
from ..asking import Answer, Check, Compared, stopped_early

_QUESTION = Question.RESUMES_CORRECTLY
_MOST_SNAPSHOTS = 4


def _skipped(why: str) -> Answer:
    return Answer(_QUESTION, skipped=why)


def _hint(check: Check) -> str:
    if check.resume_arguments:
        return "See whether the script uses the arguments that you gave with --resume."
    return 'If it needs arguments in order to resume, pass --resume "ARGS".'


def _is_named(saved: SavedFile, arguments: Sequence[str]) -> bool:
    values = (word.rpartition("=")[2] for word in arguments)
    named = (Path(os.path.abspath(value)) for value in values if value)
    return any(Path(saved.path).is_relative_to(path) for path in named)


def _saves_to_stop_after(
    saves: list[SavedFile], steps: int, arguments: Sequence[str]
) -> list[SavedFile]:
    """Stop once each line that saves has done so, and before the script has nothing left to do."""
    saves = sorted(saves, key=lambda one: one.step)
    early = [one for one in saves if one.step < steps] or saves
    firsts = list({one.where: one for one in reversed(early)}.values())
    firsts += [one for one in saves if _is_named(one, arguments)][:1]
    return [one for one in saves if one.step <= max(first.step for first in firsts)]


def _runs(check: Check, saves: list[SavedFile]) -> tuple[Recording, Recording]:
    steps = tuple(sorted({one.step for one in saves})[-_MOST_SNAPSHOTS:])
    saving = replace(check.eager_again("until it saves", TakeSnapshots(steps)), keeps_files=True)
    unbroken = check.runs.get(saving)
    plain = replace(check.eager, label="resumed", changes=check.launch_changes)
    # A script may read through all of its earlier batches to get back to its place.
    seconds = 30 + 4 * unbroken.seconds
    resumed = replace(plain, files_from=saving, arguments=check.resume_arguments, seconds=seconds)
    return unbroken, check.runs.get(resumed.changed(TakeSnapshots()))


def _load_line(saves: list[SavedFile], unbroken: Recording, resumed: Recording) -> str:
    """Return the line at which the resumed run read a checkpoint, and not its data, say."""

    def holds(folder: str, files: Iterable[str]) -> bool:
        return any(Path(file).is_relative_to(os.path.realpath(folder)) for file in files)

    saved = [os.path.realpath(one.path) for one in saves]
    # A script may save under a temporary name, and then rename the file.
    was_renamed = not all(holds(path, unbroken.written) for path in saved)
    candidates = [*saved, *(unbroken.written if was_renamed else ())]
    lines = (
        line
        for rank in resumed.files_read
        for path, line in rank.items()
        if holds(path, candidates)
    )
    return next(lines, "")


def ask(compared: Compared) -> Answer:
    check, eager = compared.pair.check, compared.pair.eager
    if not (eager and eager.steps):
        return stopped_early(_QUESTION)
    if not check.eager.get(WatchTraining):
        return _skipped("The check did not watch the script's checkpoints in this run.")
    if not compared.trains_as_written:
        return _skipped(
            "This is asked only of a job that agrees with eager and keeps its replicas equal."
        )
    if not (saves := [one for rank in eager.saved_files for one in rank if one.path]):
        steps = count(len(eager.steps), "optimizer step")
        return _skipped(f"The script saved no checkpoint in its first {steps}.")
    if check.may_write_files:
        return _skipped(
            "With --allow-writes, a further save could replace one of your checkpoints."
        )
    saves = _saves_to_stop_after(saves, len(eager.steps), check.resume_arguments)
    unbroken, resumed = _runs(check, saves)
    files = some(list(dict.fromkeys(portable(one.path) for one in reversed(saves))), 2)
    if unbroken.failures or not all(unbroken.snapshots):
        return _skipped("The script did not get as far as its save a second time.")
    where = _load_line(saves, unbroken, resumed)
    if not all(resumed.snapshots):
        return _without_a_step(check, resumed, files, has_read=bool(where))
    # A script may work out its place from the length of an epoch, or from its new arguments.
    exact = not (check.resume_arguments or Event.EPOCH_SHORTENED in unbroken.events)
    pairs = zip(unbroken.snapshots, resumed.snapshots, strict=False)
    ranks = [found for own, later in pairs if (found := compare_rank(own, later[0], exact=exact))]
    if not (ranks and (where or any(rank.loaded for rank in ranks))):
        return _skipped(
            f"Started again after saving {files}, the script did not load it. {_hint(check)}"
        )
    if lost := {part: facts for rank in reversed(ranks) for part, facts in rank.lost.items()}:
        remark = Remark(WarningKind.NOT_RESTORED, lost=lost, step=ranks[0].step, where=where)
        return Answer(_QUESTION, warnings=[remark])
    notes = [Remark(Note.RESUMES_ELSEWHERE)] if False in (one.same_loss for one in ranks) else []
    return Answer(_QUESTION, wording.covered(ranks[0]), notes=notes)


def _without_a_step(check: Check, resumed: Recording, files: str, *, has_read: bool) -> Answer:
    started = f"Started again after saving {files}"
    if not resumed.failures:
        return _skipped(f"{started}, the script ended without training. {_hint(check)}")
    failure = resumed.failures[0]
    where = f" at {failure.where}" if failure.where else ""
    happened = f"{failure.who} {what_happened(failure)}{where}"
    # Without a load, it may only refuse to overwrite its files, or have been given wrong arguments.
    if resumed.timed_out or not has_read:
        return _skipped(f"{started}, {happened}. {_hint(check)}")
    return Answer(
        _QUESTION, warnings=[Remark(WarningKind.RESUME_FAILS, files=files, happened=happened)]
    )
