"""Which runs a script needs, and the evidence that they give. A script that agrees needs two."""

from dataclasses import dataclass, field, replace

from ..judge import between_runs as between
from ..judge.measure import Limits
from ..judge.verdict import Decision, Evidence, decide, first_finding, tell
from ..result import Comparison
from ..settings import Settings
from .runs import Ran, Runs

_GROSS = 0.3  # No kink in an activation explains an error past this.


@dataclass
class Findings:
    control: Ran
    subject: Ran = field(default_factory=Ran)
    rows: list[Comparison] = field(default_factory=list)  # The subject beside the control.
    replicas: list[Comparison] = field(default_factory=list)
    control_replicas: list[Comparison] = field(default_factory=list)
    steps: int = 0  # How many were compared.
    obstacle: str | None = None
    notes: list[str] = field(default_factory=list)
    same_forward: bool = False  # At the first finding.
    runs_only_once: bool = False  # A second run fails, with compile or without.

    def decision(self, timeout: float) -> Decision:
        control = self.control.evidence(self.control_replicas)
        subject = self.subject.evidence(self.rows + self.replicas)
        for failure in [*subject.failures[:1], *control.failures[:1]]:
            if failure.summary.startswith("ObserverError"):
                why = tell(failure).removeprefix("raised ObserverError: ")
                return Decision("inconclusive", f"The script's steps could not be recorded: {why}.")
        if self.runs_only_once:
            why = "hung" if subject.timed_out else tell(subject.failures[0])
            reason = (
                f"The script's first run went well, and later ones failed with compile and "
                f"without, as when it refuses what an earlier run wrote. The second {why}."
            )
            return Decision("inconclusive", reason)
        hung = control.timed_out  # Then the compiled run was not started.
        steps = [self.steps] * len(control.ranks)
        evidence = Evidence(steps, timeout, control if hung else subject, control, True)
        decision = decide(replace(evidence, obstacle=self.obstacle, script=True))
        if decision.verdict != "timeout":
            return decision
        when = "already without compile" if hung else "in the run with compile"
        too = True if hung else None if control.failures else False
        return Decision("timeout", f"{decision.reason[:-1]}, {when}.", None, too)


def inquire(runs: Runs, settings: Settings, *, dropout: bool = True) -> Findings:
    found = Findings(runs.launch("without compile", dropout=dropout))
    if found.control.outcome.timed_out:
        return found
    found.subject = runs.launch("as written", compiled=True, follow=found.control, dropout=dropout)
    if found.subject.outcome.failures:
        if not found.control.outcome.failures:
            again = runs.launch("without compile again", dropout=dropout)
            found.runs_only_once = bool(again.outcome.failures)
        return found
    if not _align(found):
        return found
    _compare_replicas(found, settings)
    subject, control = found.subject.steps[: found.steps], found.control.steps
    limits = between.limits_for(subject)
    if name := between.first_unequal_start(subject, control, limits):
        found.obstacle = (
            f"The two runs did not start from the same weights ({name}). The script seeds from "
            f"something that changes, such as the time, or resumes from what the first run wrote."
        )
        return found
    found.rows = between.compare_runs(subject, control, limits)
    if not between.has_signal(control):
        found.obstacle = "Every gradient is zero or None, so there is nothing to compare."
    if not first_finding(found.rows):
        return found
    if first_finding(found.control_replicas) and first_finding(found.replicas):
        found.rows = []  # The script is wrong as it stands, whatever these would turn out to be.
        return found
    _rule_out_chance(found, runs, limits, dropout)
    if not (culprit := first_finding(found.rows)):
        return found
    have, want = (steps[culprit.step - 1] for steps in (subject, control))
    found.same_forward = all(map(between.same_loss, have, want, [limits] * len(have)))
    drew = any(step.drew_random for step in have)
    if found.same_forward or not (drew and between.makes_kernels(subject)):
        return found
    # Inductor may lay a tensor out differently, and then the same numbers make another mask.
    if dropout:
        found = inquire(runs, settings, dropout=False)
        found.notes.append(
            "The compiled model drew other random numbers than eager, which Inductor may do. "
            "So both runs were repeated with dropout turned off, and dropout is not checked."
        )
        return found
    found.rows = []
    found.obstacle = (
        "The runs differ from the forward pass on, where the compiled model draws random numbers "
        "that Inductor need not draw as eager does. Turn that randomness off, and check again."
    )
    return found


def _align(found: Findings) -> bool:
    """Count the steps that both runs took on the same batches. False if there is none."""
    subject, control = found.subject.steps, found.control.steps
    for have, want in zip(subject, control, strict=False):
        if [s.weights.keys() for s in have] != [s.weights.keys() for s in want]:
            found.obstacle = (
                f"At optimizer step {found.steps + 1} the runs stepped different parameters, as "
                f"when optimizers step from hooks in the backward pass, which compile reorders."
            )
            found.steps = 0
            return False
        if [s.backward_passes for s in have] != [s.backward_passes for s in want]:
            break
        found.steps += 1
    if found.control.outcome.failures:
        return False  # The judge says so.
    if not (subject and control):
        where = "" if not (subject or control) else " in one of the runs"
        found.obstacle = (
            f"No optimizer step was seen on every rank{where}: the script ended without calling "
            f"step() on a torch.optim.Optimizer in the process that was started."
        )
    elif found.steps < min(len(subject), len(control)):
        parted = (
            f"At optimizer step {found.steps + 1} the runs had made different numbers of backward "
            f"passes, as when a gradient scaler skips a step in only one of them"
        )
        if found.steps:
            found.notes.append(f"{parted}. Only the steps before it were compared.")
        else:
            found.obstacle = f"{parted}. Lower the scaler's init_scale, and check again."
    elif len(subject) != len(control):
        found.obstacle = (
            f"The script took {len(control)} optimizer steps without compile, and {len(subject)} "
            f"as written."
        )
    return found.steps > 0


def _compare_replicas(found: Findings, settings: Settings) -> None:
    subject, control = found.subject.steps[: found.steps], found.control.steps[: found.steps]
    if settings.world_size > 1 and not all(facts.group_size for facts in found.control.ranks):
        found.obstacle = (
            f"The script made no process group, so its {settings.world_size} ranks train apart. "
            f"If it is meant for one process, check it with a world size of 1."
        )
        return
    if unclear := between.maybe_shards(control):
        found.obstacle = (
            f"{min(unclear)} is under no DDP, FSDP or DTensor, and both its weights and its "
            f"gradients differ between ranks: it is a shard that the script cuts itself, or a "
            f"replica that is neither seeded nor reduced."
        )
    found.replicas = between.compare_all_replicas(subject, control, unclear)
    found.control_replicas = between.compare_all_replicas(control, control, unclear)


def _rule_out_chance(found: Findings, runs: Runs, limits: Limits, dropout: bool) -> None:
    """Before compile is blamed: does the script repeat itself, and what does rounding do to it?"""
    subject, control = found.subject.steps[: found.steps], found.control.steps
    again = runs.launch("without compile again", follow=found.control, dropout=dropout)
    differs = first_finding(between.compare_runs(again.steps[: found.steps], control, limits))
    if differs or len(again.steps) < found.steps:
        how = "the second did not get as far as the first"
        if differs:
            how = f"first in the {differs.kind} of {differs.name} at step {differs.step}"
        found.rows = []
        found.obstacle = (
            f"Two runs without compile disagree with each other, {how}. The script draws from "
            f"something that cannot be seeded from outside, or reads what an earlier run wrote."
        )
        return
    jostled = [again.steps]
    for sign in (1, -1):
        ran = runs.launch("with other rounding", follow=found.control, jostle=sign, dropout=dropout)
        jostled.append(ran.steps)
        found.rows = between.compare_runs(subject, control, limits, jostled)
        if not (culprit := first_finding(found.rows)):
            found.notes.append(
                "The allowance is wider, because moving each layer's output by a rounding "
                "changes the uncompiled run by as much."
            )
            return
        if any(row.problem or row.error > _GROSS for row in found.rows if row.step == culprit.step):
            return
