"""The two questions about a run's numbers, which together decide whether that run is right."""

from ..judge.decide import first_finding
from .asking import Compared, Pair
from .questions import matches_baseline, replicas


def compare(pair: Pair) -> Compared:
    agreement = replicas.ask(pair)
    in_both_runs = (agreement.comparisons, agreement.eager_comparisons)
    numbers = matches_baseline.ask(pair, wrong_anyway=all(map(first_finding, in_both_runs)))
    return Compared(pair, numbers, agreement)
