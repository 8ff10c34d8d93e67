"""Are the compiled run's losses, gradients, updates and outputs those of the baseline?"""

from collections.abc import Iterator
from dataclasses import replace

from ...core.formats.results import Remark, WarningKind
from ...instrument.changes import GoFurther
from ...judge import coverage
from ...judge.compare import Steps
from ...report.sentences.verdict import count, some
from ..asking import Answer, Compared, Pair

_MUCH_OF_THE_MODEL = 1 / 3


def ask(pair: Pair, *, wrong_anyway: bool) -> Answer:
    return pair.check.baseline.compare(pair, wrong_anyway=wrong_anyway)


def with_coverage(compared: Compared) -> Answer:
    """Add to the answer what it rests on, and what could not be tested."""
    pair, answer = compared.pair, compared.numbers
    if not answer.comparisons:
        return answer
    steps = pair.compiled.steps[: max(pair.steps)]
    rows = [*answer.comparisons, *answer.nudged_comparisons]
    gradients = coverage.gradients(steps, rows)
    sentences = [_what_agrees(answer, steps, gradients)]
    if gradients.too_small:
        sentences.append(f"The gradients of {some(gradients.too_small, 3)} were too small to test.")
    if pair.check.is_script and coverage.updates_are_too_small(steps, rows):
        sentences.append("The compiled optimizer's updates were too small to test.")
    if noisy := coverage.noisy_updates(rows):
        sentences.append(f"The updates of {some(noisy, 3)} were mostly rounding, even in eager.")
    sentences += _about_calls(answer, steps)
    if pair.check.is_script:
        sentences += _about_reach(pair, steps)
    warnings = []
    is_much = gradients.share_too_small > _MUCH_OF_THE_MODEL
    if is_much and compared.decision.verdict == "pass" and not pair.check.quick:
        facts = {"names": gradients.too_small, "share": gradients.share_too_small}
        warnings.append(Remark(WarningKind.GRADIENTS_NOT_TESTED, **facts))
    return replace(answer, covered=" ".join(sentences), warnings=warnings)


def _what_agrees(answer: Answer, steps: Steps, gradients: coverage.Gradients) -> str:
    kinds = {row.kind for row in answer.comparisons}
    parts = ["The loss"] if "loss" in kinds else []
    parts.append(
        f"{'the' if parts else 'The'} gradients of {len(gradients.tested)} of "
        f"{count(len(gradients.sizes), 'parameter')}"
    )
    parts += [f"the {kind}s" for kind in ("update", "buffer") if kind in kinds]
    subject = f"{', '.join(parts[:-1])} and {parts[-1]}" if parts[1:] else parts[0]
    return f"{subject} agree in {count(len(steps), 'optimizer step')}."


def _other_sites(steps: Steps) -> list[str]:
    calls = (call for ranks in steps for step in ranks for call in step.calls.values())
    return list(dict.fromkeys(call.site for call in calls if not call.is_training))


def _about_calls(answer: Answer, steps: Steps) -> Iterator[str]:
    rows = [row for row in answer.comparisons if row.kind == "output"]
    agreeing = {row.name for row in rows if row.judgeable}
    left_out = list(dict.fromkeys(row.name for row in rows if not row.judgeable))
    sites = _other_sites(steps)
    if compared := [site for site in sites if any(site in name for name in agreeing)]:
        yield f"Outside training, the results of {some(compared, 3)} agree too."
    if never := [s for s in sites if s not in compared and not any(s in n for n in left_out)]:
        yield f"The check saw no result of {some(never, 3)} that it could compare."
    # The loss and the gradients already cover the outputs of a training pass.
    if left_out := [name for name in left_out if any(site in name for site in sites)]:
        yield (
            f"Some calls could not be compared, because of random numbers, rounding or different "
            f"inputs: {some(left_out, 3)}."
        )


def _about_reach(pair: Pair, steps: Steps) -> Iterator[str]:
    missed = []
    if ends := max(step.epoch_ends for step in steps[-1]):
        yield f"The steps include {count(ends, 'epoch end')}."
    elif pair.check.compiled.get(GoFurther):
        missed.append("no epoch end")
    if not _other_sites(steps):
        missed.append("no compiled validation pass")
    if missed:
        yield f"The check saw {' and '.join(missed)}."
    last = max(one.last_graph_step for one in pair.compiled.compilations)
    if last > len(steps):
        yield f"A graph that was compiled in step {last} was not compared."
    if not pair.check.compiled.get(GoFurther):
        yield "It did not go on to the end of an epoch."
