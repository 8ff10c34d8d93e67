"""Putting what a check found into a Result, with its checklist."""

from collections.abc import Iterator
from dataclasses import replace

from ..core.formats.results import TROUBLESHOOTING, ChecklistLine, Note, Question, Remark
from ..core.recording import Conditions
from ..core.releases import is_tested
from ..judge.decide import first_finding, first_unjudgeable, worst_by_step
from ..report.result import Result, with_notes
from ..report.sentences import cause, verdict
from ..report.sentences.warnings import warning
from . import faults
from .asking import Answer
from .engine import Findings
from .questions import checkpoint


def with_findings(result: Result, findings: Findings) -> Result:
    """`result` says what was asked for. This adds what the runs showed."""
    evidence, diagnosis = findings.compared.evidence, findings.diagnosis
    compiled, eager, decision = evidence.compiled_run, evidence.eager_run, diagnosis.decision
    seen = compiled.steps[0][0].conditions if compiled.steps else Conditions()
    ranks, reason, fault = list(compiled.ranks), _reason(findings), diagnosis.fault
    for rank, (loads, what) in checkpoint.outcomes(compiled).items():
        ranks[rank] = replace(ranks[rank], checkpoint=what, checkpoint_loads=loads)
    main_runs = [compiled, eager] if eager else [compiled]
    failures = [run.failures for run in main_runs] + [run.ended_early for run in main_runs[::-1]]
    result = replace(
        result,
        verdict=decision.verdict,
        reason=reason,
        checklist=_checklist(findings, reason),
        compiled_graphs=[facts.graphs for facts in ranks] or [0] * result.world_size,
        culprit=decision.culprit,
        without_compile_too=decision.without_compile_too,
        worst=worst_by_step(evidence.comparisons),
        control_worst=worst_by_step(evidence.eager_comparisons),
        compared=len(evidence.comparisons),
        ranks=ranks,
        failures=next(filter(None, failures), []),
        eager_failure=verdict.other_failure(decision, evidence),
        float32_flags=dict(seen.float32_flags),
        warnings=[warning(remark) for answer in findings.answers for remark in answer.warnings],
        cause=diagnosis.cause,
        fix=cause.fix(diagnosis.cause, fault.fix if fault else None),
        troubleshooting=f"{TROUBLESHOOTING}#{fault.entry}" if fault else None,
    )
    pair = findings.compared.pair
    notes = [*pair.check.notes, *pair.notes, *(n for one in findings.answers for n in one.notes)]
    if not is_tested(result.versions["torch"]):
        notes.append(Remark(Note.UNTESTED_TORCH, version=result.versions["torch"]))
    if seen.tf32:
        flags = (f"{to} in {name}" for name, to in seen.float32_flags.items() if to != "ieee")
        notes.append(Remark(Note.TF32, flags=" and ".join(flags)))
    return with_notes(result, notes)


def _reason(findings: Findings) -> str:
    evidence, diagnosis = findings.compared.evidence, findings.diagnosis
    decision = diagnosis.decision
    sentences = [verdict.reason(decision, evidence, findings.compared.pair.check.timeout)]
    if said := faults.out_of_step(decision.failures):
        sentences.append(cause.out_of_step(said))
    if said or decision.verdict == "timeout":
        run = evidence.compiled_run if evidence.compiled_run.failures else evidence.eager_run
        sentences.append(cause.whereabouts(decision.failures, run.ranks if run else []))
    if diagnosis.cause:
        sentences.append(cause.location(diagnosis.cause))
    return " ".join(filter(None, sentences))


def _deciding_question(findings: Findings) -> Question | None:
    """The question whose answer is the verdict. A pass rests on all of them."""
    compared, decision = findings.compared, findings.diagnosis.decision
    if decision.verdict == "pass":
        return None
    if decision.verdict == "not_compiled":
        return Question.COMPILED_CODE_RAN
    if decision.culprit:
        is_about_replicas = decision.culprit.kind == "replica"
    elif not any(compared.pair.steps) or compared.pair.compiled.failures:
        return Question.JOB_RUNS
    else:
        is_about_replicas = decision.obstacle is compared.replicas.obstacle
    return Question.REPLICAS_AGREE if is_about_replicas else compared.numbers.question


def _checklist(findings: Findings, reason: str) -> list[ChecklistLine]:
    deciding, lines = _deciding_question(findings), list[ChecklistLine]()
    if deciding:
        is_judged = findings.diagnosis.decision.verdict not in ("inconclusive", "unsupported")
        lines.append(ChecklistLine(deciding, "failed" if is_judged else "unknown", reason))
    for answer in findings.answers:
        own = list(_lines(answer))
        if answer.question is deciding:
            own = [line for line in own if line.status == "warning"]
        lines += own
    return sorted(lines, key=lambda line: list(Question).index(line.question))


def _lines(answer: Answer) -> Iterator[ChecklistLine]:
    question, wrong = answer.question, first_finding(answer.comparisons)
    unsure = first_unjudgeable(answer.comparisons)
    if answer.failure or wrong:
        text = verdict.finding(wrong) if wrong else answer.failure
        yield ChecklistLine(question, "failed", text)
    elif answer.obstacle:
        yield ChecklistLine(question, "unknown", verdict.sentence(answer.obstacle))
    elif unsure:
        has_reference = question is Question.MATCHES_ONE_PROCESS
        yield ChecklistLine(question, "unknown", verdict.swamped(unsure, has_reference))
    elif answer.skipped or not (answer.covered or answer.warnings):
        yield ChecklistLine(question, "skipped", answer.skipped or "Nothing was recorded for this.")
    elif not answer.warnings or answer.comparisons:
        yield ChecklistLine(question, "ok", answer.covered)
    for found in map(warning, answer.warnings):
        text = f"{found.message} Fix: {found.fix}"
        yield ChecklistLine(question, "warning", text, found.troubleshooting)
