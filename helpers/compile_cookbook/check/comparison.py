"""The two questions about a run's numbers, which together decide whether that run is right."""

from dataclasses import replace

from ..core.formats.results import Note, Obstacle, Remark
from ..judge.decide import first_finding
from ..report.sentences.verdict import sentence
from .asking import Compared, Pair
from .questions import matches_baseline, replicas


def compare(pair: Pair) -> Compared:
    """Compare as many steps as can be judged. Only the first steps are required for a verdict."""
    compared = shorter = _ask(pair)
    while obstacle := shorter.decision.obstacle:
        steps = max(shorter.pair.steps, default=0)
        if not steps > pair.first_steps > 0:
            break
        if obstacle.kind is Obstacle.OTHER_RANDOM_NUMBERS:  # A real fault may be behind it.
            break
        row = obstacle.facts.get("row")
        last = max(pair.first_steps, min(row.step, steps) - 1 if row else 0)
        note = Remark(Note.STOPPED_SOONER, step=last, why=sentence(obstacle))
        shorter = _ask(replace(pair, steps=[last] * len(pair.steps), notes=[*pair.notes, note]))
    return compared if shorter.decision.obstacle else shorter


def _ask(pair: Pair) -> Compared:
    agreement = replicas.ask(pair)
    in_both_runs = (agreement.comparisons, agreement.eager_comparisons)
    numbers = matches_baseline.ask(pair, wrong_anyway=all(map(first_finding, in_both_runs)))
    return Compared(pair, numbers, agreement)
