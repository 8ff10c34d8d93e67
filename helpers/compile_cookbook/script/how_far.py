"""Deciding whether a script is followed past its first steps, and with how short an epoch."""

from collections.abc import Callable

from ..check.asking import Diagnosis
from ..check.runs import Runs
from ..core.formats.results import Note, Remark
from ..core.recording import Event
from ..core.spec import RunSpec
from ..instrument.changes import GoFurther
from ..judge.decide import Decision, Evidence, decide
from ..judge.runs import first_steps
from ..report.sentences.verdict import sentence, what_happened
from .request import STEPS, ScriptRequest

Plan = tuple[RunSpec, tuple[Remark, ...]]
Blame = Callable[[Decision, Evidence], Diagnosis | None]


def allow(eager: RunSpec, request: ScriptRequest) -> Plan:
    """Let the run go further, unless it could then replace a real checkpoint with its own."""
    if not (request.allow_writes or request.allow_network):
        return eager.changed(GoFurther()), ()
    why = (
        "With --allow-writes or --allow-network, a save at the end of a short epoch could replace "
        "one of your checkpoints. Pass --steps to go further."
    )
    return eager, (Remark(Note.STOPPED_SOONER, step=STEPS, why=why),)


def settle(eager: RunSpec, runs: Runs, blame: Blame) -> Plan:
    """Go less far if the check itself may have made the eager run fail after its first steps."""
    run = runs.get(eager)
    if places := sorted(set(filter(None, run.stalled_at))):
        why = (
            f"Without compile, the script was still at {' and '.join(places)} when the time for "
            f"further steps ran out. That may be a long evaluation or a hang. Pass --steps to wait."
        )
        return eager, (Remark(Note.STOPPED_SOONER, step=len(run.steps), why=why),)
    if not (run.failures and Event.WENT_FURTHER in run.events):
        return eager, ()
    failure = run.failures[0]
    where = f" at {failure.where}" if failure.where else ""
    happened = f"{failure.who} {what_happened(failure)}{where}"
    evidence = Evidence(run, run)
    diagnosis = blame(decide(evidence), evidence)
    if run.timed_out or (diagnosis and diagnosis.decision.obstacle):
        obstacle = diagnosis and diagnosis.decision.obstacle
        why = sentence(obstacle) if obstacle else f"After that, {happened}."
        step = first_steps(run.steps, STEPS)
        return eager.without(GoFurther), (Remark(Note.STOPPED_SOONER, step=step, why=why),)
    if Event.EPOCH_SHORTENED not in run.events:
        return eager, ()  # A plain launch fails in the same way.
    whole_epochs, notes = settle(eager.changed(GoFurther(shortens_epochs=False)), runs, blame)
    return whole_epochs, (Remark(Note.EPOCHS_KEPT, happened=happened), *notes)
