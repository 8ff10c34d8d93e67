"""Do the ranks that should hold the same gradients and weights really hold the same ones?"""

from ...core.formats.results import Comparison, Question
from ...judge.compare import Steps
from ...judge.replicas import compare_replicas
from ...report.sentences.verdict import count
from ..asking import Answer, Pair, ReplicaRules, stopped_early


def compare_all_steps(steps: Steps, rules: ReplicaRules) -> list[Comparison]:
    return [
        row
        for end, precision in enumerate(rules.precisions[: len(steps)], start=1)
        for row in compare_replicas(
            steps[:end],
            precision,
            unclear=rules.unclear,
            reduced_later=rules.reduced_later,
            followed=rules.gradients_from,
        )
    ]


def ask(pair: Pair) -> Answer:
    if not any(pair.steps) or pair.compiled.failures:
        return stopped_early(Question.REPLICAS_AGREE)
    rules = pair.check.baseline.replica_rules(pair)
    rows = compare_all_steps(pair.compiled.steps, rules)
    names, skipped = {row.name for row in rows}, ""
    if not (rules.precisions or rules.obstacle):
        return stopped_early(Question.REPLICAS_AGREE)
    if not (rows or rules.obstacle):
        skipped = "No two ranks hold the same part of a parameter."
        if rules.unclear:
            skipped = "Nothing describes how the ranks divide the model among themselves."
    left_out = f" Another {len(rules.unclear)} may be shards, and were left out."
    return Answer(
        Question.REPLICAS_AGREE,
        covered=f"The ranks' copies of {count(len(names), 'parameter')} are equal in every step."
        + (left_out if rules.unclear else ""),
        skipped=skipped,
        comparisons=rows,
        eager_comparisons=compare_all_steps(pair.eager.steps, rules) if pair.eager else [],
        obstacle=rules.obstacle,
        notes=[rules.note] if rules.note else [],
    )
