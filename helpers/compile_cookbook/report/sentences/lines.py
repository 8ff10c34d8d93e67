"""The verdict and the checklist of a comparison of two launch lines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...core.formats.results import ChecklistLine, Failure, Question, Remark, Verdict
from ...core.recording import Recording
from ...judge import by_name
from ...judge.decide import Decision
from ...judge.lines import Data, Difference, TwoRuns
from .division import joined, percent
from .verdict import count, sentence, some, what_happened


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    lines: list[ChecklistLine]
    steps: int = 0
    failures: list[Failure] = field(default_factory=list)
    fix: str | None = None
    notes: Sequence[Remark] = ()

    @property
    def reason(self) -> str:
        wrong = (line.text for line in self.lines if line.status in ("failed", "unknown"))
        return next(wrong, "The two lines compute the same gradients and updates.")


def _unknown(question: Question, text: str) -> Outcome:
    return Outcome("inconclusive", [ChecklistLine(question, "unknown", text)])


def did_not_run(letter: str, run: Recording, decision: Decision, fix: str | None) -> Outcome:
    if not run.failures:
        text = (
            f"Line {letter} ended before every rank had called step() on a torch.optim.Optimizer."
        )
        line = ChecklistLine(Question.JOB_RUNS, "unknown", text)
        return Outcome("inconclusive", [line], failures=run.ended_early, fix=fix)
    if decision.obstacle:
        line = ChecklistLine(
            Question.JOB_RUNS, "unknown", f"Line {letter}: {sentence(decision.obstacle)}"
        )
    else:
        text = f"In line {letter}, {run.failures[0].who} {what_happened(run.failures[0])}."
        line = ChecklistLine(Question.JOB_RUNS, "failed", text)
    return Outcome(decision.verdict, [line], failures=run.failures, fix=fix)


def cannot_be_compared(runs: TwoRuns) -> Outcome | None:
    if name := by_name.other_shape(*runs.steps[0]):
        first, second = (by_name.shapes(ranks).get(name, "missing") for ranks in runs.steps[0])
        text = f"The models differ: {name} is {first} in line A, and {second} in line B."
    elif name := runs.unknown_shards():
        text = (
            f"The ranks of one line hold different values under the name {name}, and nothing says "
            f"how they make up one tensor. Seed the ranks alike if they are meant to be replicas."
        )
    elif runs.gaps:
        return None
    elif name := by_name.other_start(*runs.steps[-1]):
        text = (
            f"No step began with the same {name} in both lines. Line B can take line A's weights "
            f"only after a first step, and only if TMPDIR has room for them."
        )
    else:
        return _unknown(Question.GRADIENTS_AGREE, "Line A's gradients are zero or not finite.")
    return _unknown(Question.SAME_START, text)


def could_not_hold(runs: TwoRuns) -> Outcome:
    failures = runs.first.failures + runs.second.failures
    why = (
        f"{failures[0].who} {what_happened(failures[0])}"
        if failures
        else "no step could be compared"
    )
    return _unknown(
        Question.GRADIENTS_AGREE,
        f"The gradients differ, but other data or other random numbers may be the cause. In the "
        f"runs that would tell, {why}.",
    )


def other_randomness(first: Sequence[str], second: Sequence[str]) -> Outcome:
    letter, only = ("A", set(first) - set(second))
    if not only:
        letter, only = "B", set(second) - set(first)
    return _unknown(
        Question.GRADIENTS_AGREE,
        f"The gradients differ as written, and agree once {joined(sorted(only))} can no longer "
        f"vary. Only line {letter} uses that, so the lines may not train alike.",
    )


def not_calibrated() -> Outcome:
    text = "The gradients differ, but the run that measures how much of that is rounding failed."
    return _unknown(Question.GRADIENTS_AGREE, text)


def other_data(step: int, data: Data) -> Outcome:
    if data.are_same is None:
        text = "The gradients differ, but the check could not see whether the data are the same."
        return _unknown(Question.SAME_DATA, text)
    what = "samples from its DataLoader" if data.from_loader else "different input rows"
    counts = "line A had {} {what} and line B had {}".format(*data.counts, what=what)
    how = (
        counts
        if data.counts[0] != data.counts[1]
        else "they had equally many samples, but other ones"
    )
    return _unknown(
        Question.SAME_DATA,
        f"The two lines read different data, so their training cannot be compared. In step {step}, "
        f"{how}. Give both the same global batch size and data seed, and turn off any random "
        f"augmentation in the dataset.",
    )


def _how(found: Difference, what: str) -> str:
    if not math.isfinite(found.size):
        return f"At step {found.step}, line B's {what} are not finite, or line A's are zero."
    if found.factor:
        return f"At step {found.step}, line B's {what} are {found.factor:.3g} times line A's."
    return f"At step {found.step}, the {what} differ by {percent(found.size)}."


def _module(name: str) -> str:
    return f"the module {name}" if name else "the model's own forward"


def _where(runs: TwoRuns, found: Difference, tolerance: float) -> str:
    has_outputs, module = runs.first_module(found.step, tolerance)
    if module is not None:
        return f"The first output that differs is that of {_module(module)}."
    last = found.names[-1].rpartition(".")[0] or "the model itself"
    agree = "No module's output differs, so look at the loss and at the backward pass. "
    backward = f"The first module that differs in the backward pass is {last}."
    return agree + backward if has_outputs else backward


def _gradients(runs: TwoRuns, tolerance: float, *, only_with_compile: bool) -> ChecklistLine:
    first, second = (", ".join(map(str, sorted(one))) or "0" for one in runs.dropout_rates())
    if found := runs.gradients(tolerance):
        text = f"{_how(found, 'gradients')} {_where(runs, found, tolerance)}"
        text += " Without compile, they agree." if only_with_compile else ""
    elif first != second:
        text = f"Line A's dropout rates are {first}, and line B's are {second}."
    else:
        names = {name for gap in runs.gaps.values() for name in gap.want}
        size, steps = max(gap.size() for gap in runs.gaps.values()), count(len(runs.gaps), "step")
        text = f"The gradients of {count(len(names), 'parameter')} agree to {size:.0e} in {steps}."
        return ChecklistLine(Question.GRADIENTS_AGREE, "ok", text)
    return ChecklistLine(Question.GRADIENTS_AGREE, "failed", text)


def _updates(runs: TwoRuns, gradients: ChecklistLine) -> ChecklistLine:
    question, (found, were_tested) = Question.UPDATES_AGREE, runs.updates()
    if gradients.status != "ok":
        return ChecklistLine(question, "skipped", "The gradients differ already.")
    if drift := runs.drift():
        step, line, name = drift
        text = f"After step {step}, the ranks of line {'AB'[line]} no longer agree on {name}."
        return ChecklistLine(question, "failed", text)
    if found:
        text = (
            f"{_how(found, 'updates')} The first that differ are those of {some(found.names, 2)}."
        )
        return ChecklistLine(
            question, "failed", f"{text} Compare the optimizers and the schedules."
        )
    if option := runs.other_option():
        text = "At step {}, the optimizer of {} has {}={:g} in line A, and {:g} in line B."
        return ChecklistLine(question, "failed", text.format(*option))
    if not were_tested:
        return ChecklistLine(
            question, "skipped", "The updates were no larger than rounding errors."
        )
    return ChecklistLine(question, "ok", "The optimizers make the same updates.")


def _losses(runs: TwoRuns, tolerance: float, gradients: ChecklistLine) -> ChecklistLine:
    question, losses = Question.LOSSES_AGREE, list(runs.losses())
    if not losses:
        return ChecklistLine(question, "skipped", "One line called backward on no scalar.")
    for step, first, second in losses:
        if not math.isclose(first, second, rel_tol=tolerance / 10, abs_tol=1e-7):
            text = f"At step {step}, the loss is {first:.6g} in line A and {second:.6g} in line B."
            if gradients.status != "ok":
                return ChecklistLine(question, "failed", text)
            text += (
                " The gradients agree, so the lines only divide it among their ranks differently."
            )
            return ChecklistLine(question, "skipped", text)
    return ChecklistLine(question, "ok", "The ranks' mean loss is the same in each step.")


def compared(
    runs: TwoRuns, tolerance: float, data: Data, *, only_with_compile: bool = False
) -> Outcome:
    start = "Both lines began from the same weights."
    if 1 not in runs.gaps and by_name.other_start(*runs.steps[0]):
        start = (
            "Line B began from other weights, and took line A's after step 1, which is left out."
        )
    seen = "the same samples from their loaders" if data.from_loader else "the same inputs"
    gradients = _gradients(runs, tolerance, only_with_compile=only_with_compile)
    lines = [
        ChecklistLine(Question.SAME_START, "ok", start),
        ChecklistLine(Question.SAME_DATA, "ok", f"In each step, both lines had {seen}.")
        if data.are_same
        else ChecklistLine(
            Question.SAME_DATA, "skipped", "The gradients agree, so there was no need."
        ),
        gradients,
        _losses(runs, tolerance, gradients),
        _updates(runs, gradients),
    ]
    failed = any(line.status == "failed" for line in lines)
    return Outcome("mismatch" if failed else "pass", lines, len(runs.gaps))


def checklist(
    found: Outcome, lines: Sequence[str], runs: Sequence[Recording]
) -> list[ChecklistLine]:
    described = [
        f"Line {letter} is `{line}`. It ran {run.ranks[0].nesting} on "
        f"{count(len(run.ranks), 'rank')}, with torch {run.named_steps[0][0].torch_version}."
        for letter, line, run in zip("AB", lines, runs, strict=False)
    ]
    ran = [ChecklistLine(Question.JOB_RUNS, "ok", text) for text in described]
    return sorted([*ran, *found.lines], key=lambda line: list(Question).index(line.question))
