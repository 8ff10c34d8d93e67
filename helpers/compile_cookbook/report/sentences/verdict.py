"""The sentences that explain a verdict, and the notes that go with it."""

import re
from collections.abc import Callable, Iterable, Sequence

from ...core.formats.results import (
    LAUNCHER_RANK,
    CheckpointFault,
    Comparison,
    Failure,
    GaveUp,
    Note,
    Obstacle,
    Problem,
    RankFacts,
    Remark,
    WarningKind,
)
from ...judge.decide import Decision, Evidence

CHECKPOINT_LOADS = "loads into the plain model, with the trained weights"
SHARDS_FIT = "has the plain model's keys, and its shards make up the trained weights"


def listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def some(names: Sequence[str], most: int = 6) -> str:
    """List the first `most` names, and say how many more there are."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def _ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {listed(ranks)}"


def error_line(failure: Failure) -> str:
    """Return the error's first line, joined with any lines that continue its sentence."""
    text = re.sub(r"(?<=:)\s*\n\s*| *\n(?=[a-z])", " ", failure.summary).splitlines()[0].strip()
    if len(text) > 200:
        text = text.partition(". ")[0]
    return f"{text[:300]} [cut short]" if len(text) > 300 else text.rstrip(".:")


def what_happened(failure: Failure) -> str:
    """Describe a failure as the rest of a sentence whose subject is the rank."""
    if failure.state == "running":
        return "ran past the timeout"
    return f"raised {error_line(failure)}" if failure.exception else error_line(failure)


def _tensor(row: Comparison) -> str:
    if row.kind == "output":
        return row.name
    if row.kind in ("loss", "buffer"):
        return "the loss" if row.kind == "loss" else f"the buffer {row.name}"
    return f"the {row.kind} of {row.name}"


def swamped(row: Comparison, has_reference: bool) -> str:
    """Explain that the baseline's own rounding error is too large for a useful comparison."""
    return (
        f"At step {row.step}, {_tensor(row)} is not finite or is swamped by rounding "
        f"{'in one process' if has_reference else 'without compile'} too (it would need a "
        f"tolerance of {row.allowance:.1e}), so a real fault could go unnoticed."
    )


def _not_repeatable(row: Comparison | None) -> str:
    how = f"first in {_tensor(row)} at step {row.step}" if row else "and the second stopped early"
    return (
        f"Two runs without compile disagree with each other, {how}, so compile cannot be judged. "
        f"Look for random numbers that cannot be seeded from outside, a clock, or an operation "
        f"that is not deterministic."
    )


def _unequal_start(name: str, other_seed: bool) -> str:
    why = (
        "The script gave torch another seed in each. Give it a fixed one."
        if other_seed
        else "torch had the same seed in both. Look for a tensor that is never initialised, or a "
        "generator that is seeded elsewhere."
    )
    return f"The two runs did not start from the same weights ({name}). {why}"


def _recompile_limit_hit(found: GaveUp) -> str:
    guard = f", on the guard {found.guard}" if found.guard else ""
    return f"at step {found.step}, {found.function} hit {found.limit}{guard} ({found.where})"


def _wider_tolerance(steps: list[int]) -> str:
    if steps:
        return (
            f"At step {listed(steps)} the tolerance is wider, because changing the weights by a "
            f"few rounding errors changes the result of a single process by that much."
        )
    return (
        "The tolerance is wider, because changing each layer's output by one rounding error "
        "changes the eager run by that much."
    )


def _restart(step: int, size: int, killed: bool) -> str:
    event = f"rank {size - 1} was killed with SIGKILL" if killed else "every process ended"
    return (
        f"After step {step} {event}, and a new group of {size} carried on. The one-process "
        f"reference ran without interruption."
    )


def _schedule_followed(names: list[str], first: float | None, last: float | None) -> str:
    rates = ""
    if first is not None and last is not None:
        rates = f" The learning rate was {first:.3g} in the first step and {last:.3g} in the last."
    return (
        f"The training loop has a schedule for {some(names)}, so the one-process reference used "
        f"the same values as rank 0.{rates} The check did not test whether this is the schedule "
        f"that you meant."
    )


def _wrong_keys(missing: int, total: int, extra: list[str]) -> str:
    found = f", and it has {extra[0]}" if extra else ""
    return f"does not load into the plain model: {missing} of {total} keys are missing{found}"


_UNEQUAL_BACKWARD_PASSES = (
    "At optimizer step {step} the runs had made different numbers of backward passes, as when a "
    "gradient scaler skips a step in only one of them. "
)
# Each value is either a format string or a function. Both are given the remark's facts.
SENTENCES: dict[Obstacle | Note | CheckpointFault | WarningKind, str | Callable[..., str]] = {
    Obstacle.OBSERVER_FAILED: lambda failure: (
        f"The script's steps could not be recorded: {error_line(failure).partition(': ')[2]}. "
        f"This is a limit of the check, and not a fault of the script."
    ),
    Obstacle.RUNS_ONLY_ONCE: lambda failure: (
        f"The script's first run went well, and later ones failed with compile and without. "
        f"The second {what_happened(failure)}."
    ),
    Obstacle.WRITE_REFUSED: lambda files, failure: (
        f"The check refused a write to {some(files)}, and then {failure.who} "
        f"{what_happened(failure)}. The code that writes there bypasses the C library, as a "
        f"statically linked program does, so the check could not redirect it. Leave that step out "
        f"for the check, or pass --allow-writes to let it change your files."
    ),
    Obstacle.NEEDS_NETWORK: lambda stopped, failure: (
        f"The check stopped {some(stopped)}, and then {failure.who} {what_happened(failure)}. If "
        f"the job needs the network, pass --allow-network. It will then send in each of its runs."
    ),
    Obstacle.TOO_FEW_STEPS: "Rank {rank} recorded {recorded} of {steps} steps; call "
    "job.record(model, loss) after every optimizer step.",
    Obstacle.NO_STEP: "No optimizer step was seen on every rank{where}: the script ended without "
    "calling step() on a torch.optim.Optimizer.",
    Obstacle.UNEQUAL_STEPS: (
        "The script took {eager} optimizer steps without compile, and {compiled} with compile."
    ),
    Obstacle.OTHER_PARAMETERS: "At optimizer step {step} the runs stepped different parameters, as "
    "when optimizers step from hooks in the backward pass, which compile reorders.",
    Obstacle.SKIPPED_STEP: (
        _UNEQUAL_BACKWARD_PASSES + "Lower the scaler's init_scale, and check again."
    ),
    Obstacle.UNEQUAL_START: _unequal_start,
    Obstacle.UNINITIALISED: lambda names: (
        f"Nothing initialised {some(names)} after to_empty, so a real run computes with whatever "
        f"was in memory."
    ),
    Obstacle.STILL_RECOMPILING: "The script was still recompiling {recompile.function} at step "
    "{recompile.step}, when its time ran short: {recompile.reason}. Raise the timeout.",
    Obstacle.NOT_REPEATABLE: _not_repeatable,
    Obstacle.CALIBRATION_FAILED: lambda failure: (
        f"The two runs differ, and the further run that measures how much of that is 16-bit "
        f"rounding {what_happened(failure)}. That run is slower than the job and needs somewhat "
        f"more memory, so try a smaller batch."
    ),
    Obstacle.OTHER_RANDOM_NUMBERS: "The runs differ from the forward pass on, where the model "
    "draws random numbers that compiled code need not draw as eager does. Turn that randomness "
    "off, and check again.",
    Obstacle.NO_PROCESS_GROUP: (
        "The script made no process group, so each of its {size} ranks trains on its own. If it "
        "is meant for one process, check it with a world size of 1."
    ),
    Obstacle.MAYBE_SHARDS: (
        "{name} is not managed by DDP, FSDP or DTensor, and differs between ranks that "
        "communicate. It is either a shard or a stage that the script cuts itself, or a replica "
        "whose gradient is not all-reduced. On each rank, the compiled run agrees with the eager "
        "run."
    ),
    Obstacle.ON_SOME_RANKS: "Only some ranks have {name}, and they exchange no activations, so "
    "nothing shows that they train one model.",
    Obstacle.REDUCTION_UNKNOWN: "The ranks do not share one gradient for {name}, and negating one "
    "rank's loss did not change its update, so nothing shows that it is averaged over the ranks.",
    Obstacle.REFERENCE_FAILED: lambda failure: (
        f"The one-process reference, which runs in float64, {what_happened(failure)}."
    ),
    Obstacle.EAGER_FAILED: lambda failure: (
        f"Without compile, {failure.who} {what_happened(failure)}."
    ),
    Obstacle.EAGER_RUN_COMPILED: (
        "The eager run ran a compiled graph, so it cannot serve as the baseline."
    ),
    Obstacle.EAGER_RUN_SHORT: "The run without compile recorded fewer steps.",
    Obstacle.NO_GRADIENTS: "The gradients are zero or None, so there is nothing to compare.",
    Obstacle.NO_LOSS: "For some batch, no rank gave job.record a loss.",
    Obstacle.SWAMPED: swamped,
    Note.REDUCED_DEPTH: "On a CPU, {model} has its real width and {real.cpu_blocks} of its "
    "{real.blocks} blocks: {millions:.0f}M parameters.",
    Note.RANDOM_MODEL: (
        "The model draws random numbers, so losses and gradients were compared with the run "
        "without compile, not with one process: a fault that both runs share shows only if "
        "replicas differ. Inductor's fallback_random was turned on so that both runs draw the "
        "same numbers, and the tolerance was measured with dropout off."
    ),
    Note.FALLBACK_RANDOM: "Inductor's fallback_random was on, so that both runs draw the same "
    "numbers.",
    Note.DROPOUT_OFF: "The compiled model drew other random numbers than eager, which Inductor may "
    "do. So both runs were repeated with fixed dropout masks, at the script's own rates.",
    Note.NUDGED: lambda weights: (
        "Some gradients were too small to test, so both runs were repeated with the weights that "
        "start at zero moved away from it after step 1."
        if weights
        else "The updates were too small to test, so both runs were repeated with a learning rate "
        "of at least 1e-3."
    ),
    Note.REFEREED: "In 16 bits the two runs differ by more than the usual tolerance. The compiled "
    "run is about as close to a run in float32 as the eager run is, or closer.",
    Note.EPOCHS_SHORTENED: "The check cut each epoch short, to get to what the script does after "
    "one. Any file that the script saved is from that short run.",
    Note.EPOCHS_KEPT: "When the check cut an epoch short, {happened}. The short epoch may be the "
    "cause, as it is if the script counts its batches, so the check used whole epochs.",
    Note.STOPPED_SOONER: "Nothing after step {step} was compared. {why}",
    Note.WITHOUT_INDUCTOR: "The C++ that Inductor wrote for the CPU did not build. A GPU does not "
    "use that code, so the check went on with the aot_eager backend. Inductor was not tested.",
    Note.UNTESTED_TORCH: "torch {version} is newer than any release that this check was tested "
    "with. The check uses private parts of torch, so it may miss something here.",
    Note.WIDER_TOLERANCE: _wider_tolerance,
    Note.TF32: (
        "float32 operations were allowed to round to {flags}, so the tolerance for low precision "
        "was used."
    ),
    Note.RESUMES_ELSEWHERE: "After resuming, the next loss differed from that of the run that did "
    "not stop, so the script went on with other batches or other random numbers. An epoch that the "
    "check cut short can cause that.",
    Note.COMPARED_WHEN_HELD: "As written, the two lines have different gradients. They were "
    "therefore compared without compile, and with {held} held equal. A difference in how "
    "often a random change is applied, such as mixup, would have been missed.",
    Note.RESTART: _restart,
    Note.SCHEDULE_FOLLOWED: _schedule_followed,
    Note.LOW_PRECISION_OPTIMIZER: lambda names: (
        f"The optimizer computes in 16 bits, as Muon does, so rounding can change much of an "
        f"update. The updates of {some(names, 3)} were therefore compared in the directions that "
        f"their gradients have, with the tolerance for low precision. Only a large fault would "
        f"show in the other directions."
    ),
    Note.BF16_PARAMETERS: (
        "The run that measures the tolerance uses bf16 parameters, as the recipe does."
    ),
    Note.UNCOMPILED_STEPS: lambda rank, steps: f"Rank {rank} ran step {listed(steps)} uncompiled.",
    Note.OVERRIDDEN: "This check sets its own {name}, so {name}={value} has no effect.",
    Note.MODEL_UNUSED: "A script brings its own model, so model has no effect.",
    Note.MODE_UNUSED: "mode={mode} has no effect with backend={backend}.",
    Note.DIST_BACKEND_UNUSED: "The process group is on {made}: dist_backend has no effect on "
    "this check.",
    Note.OPTIMIZE_DDP_UNUSED: "optimize_ddp={value} has no effect without the DDP wrapper.",
    Note.EXPOSED_STORE: "This machine allows no private network namespace, so the framework's "
    "rendezvous store listened on every interface while the check ran, as it does in ordinary use.",
    Note.XLA: "One process drives {devices} XLA devices, and is compared with one CPU process on "
    "the same global batch. Without compile, each operation runs on its own, on a single device.",
    Note.ENDED_EARLY: "The script ended after {steps} optimizer steps.",
    Note.STEPS_LEFT_OUT: _UNEQUAL_BACKWARD_PASSES + "Only the steps before it were compared.",
    Note.WATCHED_LONGER: "To see whether compilation settles, the compiled run went on to step "
    "{steps}. The numbers of the further steps were not compared.",
    Note.WATCH_CUT_SHORT: "Step {step} did not come within the timeout, with compile or without. "
    "That is after the steps that were asked for, and may be a long evaluation or a hang.",
    Note.PROJECTED: (
        "Large tensors were compared by their random projections. To keep the runs' weights "
        "equal, the optimizers got random substitute gradients for those tensors, so the loss "
        "need not fall."
    ),
    Note.ONE_UPDATE: (
        "The compiled optimizer computes in 16 bits, and weights that were recorded only as "
        "random projections cannot be reset to the eager run's values, so nothing after step "
        "{step} was compared."
    ),
    Note.CUDA_EMULATED: (
        "CUDA was emulated on the CPU, and the ranks communicated over gloo. CUDA kernels and "
        "NCCL were not tested, and nor was code that asks whether a tensor is on a GPU."
    ),
    Note.OWN_RANKS: "The script starts its own ranks, so it was run as with --command, and the "
    "world size is its own.",
    Note.REPLICAS_NOT_CHECKED: lambda names: (
        f"The ranks exchange activations, and nothing describes how they divide {some(names)}. "
        f"Each rank was compared with the same rank of the eager run, and replicas were not "
        f"checked."
    ),
    Obstacle.NEEDS_GPU: lambda what, failure: (
        f"With CUDA emulated on the CPU, the check cannot run "
        f"{what}{f' ({failure.where})' if failure.where else ''}: {error_line(failure)}."
    ),
    Note.NOT_INSPECTED: "The script fails under the hooks that look for warnings, so most kinds of "
    "warning were not looked for.",
    Note.LIMIT_ELSEWHERE: lambda found: (
        f"Outside the model's training pass, {_recompile_limit_hit(found)}."
    ),
    CheckpointFault.KEYS: _wrong_keys,
    CheckpointFault.SHAPE: "does not load into the plain model: {name} has shape {have} "
    "instead of {want}",
    CheckpointFault.VALUES: "does not restore the model: after loading it, {name} is not the "
    "trained weight",
}


def error_start(failure: Failure) -> str:
    """Return the first words of an error, without its figures, which may vary from run to run."""
    return " ".join(re.sub(r"\b\d\w*", "N", error_line(failure)).split()[:8])


def sentence(remark: Remark) -> str:
    """Write the sentence for an obstacle, a note or a fault in a checkpoint."""
    found = SENTENCES[remark.kind]
    return found.format(**remark.facts) if isinstance(found, str) else found(**remark.facts)


def other_failure(decision: Decision, evidence: Evidence) -> Failure | None:
    """Return the eager run's failure, if that is not the one that the compiled run had."""
    if decision.verdict != "error" or not (evidence.eager_run and evidence.eager_run.failures):
        return None
    own, other = decision.failures[0], evidence.eager_run.failures[0]

    def gist(failure: Failure) -> tuple[object, ...]:
        """Ranks and runs word one error with different numbers, such as ports and sizes."""
        return failure.exception, re.sub(r"\S*\d\S*", "", error_line(failure))

    return None if gist(own) == gist(other) else other


def reason(decision: Decision, evidence: Evidence, timeout: float) -> str:
    """Explain why the check reached its verdict."""
    without_compile_too, ranks = decision.without_compile_too, evidence.compiled_run.ranks
    if decision.obstacle:
        return sentence(decision.obstacle)
    if decision.culprit:
        return _mismatch(decision.culprit, without_compile_too, evidence)
    if decision.verdict == "timeout":
        running = [f.rank for f in decision.failures if f.state == "running"]
        stuck = [rank for rank in running if rank != LAUNCHER_RANK]
        when = ""
        if without_compile_too is not None:
            when = ", even without compile" if without_compile_too else ", in the run with compile"
        where = f"on {_ranks(stuck)}" if stuck else "in the launcher"
        return f"Time ran out after {timeout:g} s {where}{when}."
    if decision.verdict == "error":
        first = decision.failures[0]
        if other := other_failure(decision, evidence):
            return (
                f"With compile, {first.who} {what_happened(first)}. Without compile, {other.who} "
                f"{what_happened(other)}."
            )
        context = "With or without" if without_compile_too else "Only with"
        return f"{context} compile, {first.who} {what_happened(first)}."
    if eager := decision.eager_ranks:
        if ranks[eager[0]].gave_up:
            return not_compiled(ranks, eager)
        if evidence.obstacle:
            return f"No compiled graph ran in the training steps. {sentence(evidence.obstacle)}"
        return f"The numbers agree, but {_nothing_compiled(ranks, eager)}."
    kinds = {row.kind for row in evidence.comparisons}
    replicas = "replicas agree, " if "replica" in kinds else ""
    return (
        f"{'Losses, gradients' if 'loss' in kinds else 'Gradients'} and updates agree with "
        f"{'one process' if evidence.has_reference else 'the run without compile'} in every step, "
        f"{replicas}and compiled code ran on every rank."
    )


def _nothing_compiled(ranks: Sequence[RankFacts], eager: list[int]) -> str:
    ran_other_graphs = any(ranks[rank].graphs for rank in eager)
    what = "no graph that holds the model's parameters" if ran_other_graphs else "no compiled graph"
    return f"{what} ran in the training steps on {_ranks(eager)}"


def not_compiled(ranks: Sequence[RankFacts], eager: list[int]) -> str:
    """Explain why the ranks that are listed in `eager` trained without compiled code."""
    if not (gave_up := ranks[eager[0]].gave_up):
        return f"{_nothing_compiled(ranks, eager).capitalize()}."
    if gave_up.limit:
        hit = _recompile_limit_hit(gave_up)
        return f"Compile gave up on {_ranks(eager)}: {hit}. The rest runs eagerly."
    return f"The model ran compiled at first, and eagerly from step {gave_up.step} on."


def finding(row: Comparison) -> str:
    """Describe one failed comparison in a sentence."""
    return f"At step {row.step} on rank {row.rank}, {_finding(row)}."


def _finding(row: Comparison) -> str:
    if row.problem:
        unpaired = row.problem in (Problem.MISSING, Problem.EXTRA)
        return f"{row.name if unpaired else _tensor(row)} {row.problem}"
    if row.scale == 0:
        return f"{_tensor(row)} is zero"
    if row.scale is not None:
        return f"{_tensor(row)} is {row.scale:.5g} times what it should be"
    return f"{_tensor(row)} is off by {row.error:.1e} where {row.allowance:.1e} is allowed"


def _mismatch(culprit: Comparison, without_compile_too: bool | None, evidence: Evidence) -> str:
    clauses = [_finding(culprit)]
    at_step = [row for row in evidence.comparisons if row.step == culprit.step]
    if culprit.kind != "replica" and any(row.failed and row.kind == "replica" for row in at_step):
        clauses.append("the replicas differ")
    losses = [
        facts.losses[culprit.step - 1 : culprit.step] for facts in evidence.compiled_run.ranks
    ]
    # Rank 0's loss is correct here. If every rank has that same loss, the others probably read rank
    # 0's batch.
    if culprit.kind == "loss" and culprit.rank > 0 and all(loss == losses[0] for loss in losses):
        clauses.append("every rank has the same loss, as if from the same batch")
    ending = {
        True: "it is wrong without compile too",
        False: "it is right without compile"
        if evidence.has_reference and culprit.kind != "output"
        else "it happens only with compile",
        None: "there is no usable eager run to show whether compile causes it",
    }[without_compile_too]
    return f"At step {culprit.step} on rank {culprit.rank}, {', and '.join(clauses)}; {ending}."
