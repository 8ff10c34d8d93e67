"""Are the compiled run's losses, gradients and updates those of the baseline?"""

from dataclasses import replace

from ...report.sentences.verdict import count
from ..asking import Answer, Pair


def _covered(pair: Pair, answer: Answer) -> str:
    kinds = {row.kind for row in answer.comparisons}
    steps = [step for ranks in pair.compiled.steps[: max(pair.steps)] for step in ranks]
    parameters = {name for step in steps for name in (*step.before, *step.weights)}
    compared = {row.name for row in answer.comparisons if row.kind == "gradient"}
    with_gradient = {name for step in steps for name, one in step.gradients.items() if one.values}
    parts = ["The loss"] if "loss" in kinds else []
    parts.append(
        f"{'the' if parts else 'The'} gradients of {len(compared & with_gradient)} of "
        f"{count(len(parameters), 'parameter')}"
    )
    parts += [f"the {kind}s" for kind in ("update", "buffer") if kind in kinds]
    subject = f"{', '.join(parts[:-1])} and {parts[-1]}" if parts[1:] else parts[0]
    sentence = f"{subject} agree in {count(max(pair.steps), 'optimizer step')}."
    if pair.check.is_script:
        return f"{sentence} Later steps, and passes without gradients, were not compared."
    return sentence


def ask(pair: Pair, *, wrong_anyway: bool) -> Answer:
    answer = pair.check.baseline.compare(pair, wrong_anyway=wrong_anyway)
    return replace(answer, covered=_covered(pair, answer)) if answer.comparisons else answer
