"""The kinds of fault that have a known fix, and how to recognise them.

Each `entry` is the anchor of a heading in docs/troubleshooting.md. A fault that comes from an
upstream bug can be removed once every supported release has the fix.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..core.formats.results import Cause, Comparison, CompilerPart, Failure, Obstacle
from ..core.recording import Event, Recording
from ..core.stacks import page_for
from ..instrument.changes import NO_CACHE, CompilerChange, Setting
from ..judge.decide import Decision, Evidence, first_finding
from ..judge.replicas import started_apart
from ..launch.watch.failures import lost_a_peer


@dataclass(frozen=True)
class Fault:
    entry: str
    fix: str
    # If there is a remedy, the fault is reported only when the check passes with that change.
    remedy: tuple[CompilerPart, CompilerChange] | None = None
    # This is the fault's location, if it is known without a further run.
    at: Cause | None = None
    # This is False if compile is not to blame, even though the two runs differ.
    is_compilers_fault: bool = True
    otherwise: "Fault | None" = None  # This one is tried next, if the remedy does not help.


def _config_remedy(
    part: CompilerPart, module: str, name: str, value: object
) -> tuple[CompilerPart, CompilerChange]:
    """Build a remedy that sets `torch.<module>.config.<name>` to `value`."""
    return part, CompilerChange((Setting(f"torch.{module}.config", name, value),))


# Upstream: https://github.com/pytorch/pytorch/issues/161904
_ZERO_BUBBLE = Fault(
    "this-backward-function-was-compiled-with-non-empty-donated-buffers",
    "A zero-bubble schedule runs the backward pass twice. Compile in place and set "
    "torch._functorch.config.donated_buffer = False, or use interleaved 1F1B.",
)
# Upstream: https://github.com/pytorch/pytorch/issues/91469
_DOUBLE_BACKWARD = Fault(
    "a-gradient-penalty-fails-under-compile",
    "Compiled code cannot be differentiated twice, which create_graph=True asks for. Compute the "
    "penalty through the uncompiled module, and keep the compiled one for the rest of the loss.",
    (CompilerPart.AOT_AUTOGRAD, CompilerChange(eager_for_input_gradients=True)),
)
_DONATED_BUFFERS = Fault(
    "this-backward-function-was-compiled-with-non-empty-donated-buffers",
    "The compiled backward pass reuses the memory of its saved tensors, so it cannot run with "
    "retain_graph=True. Turn off donated_buffer before compiling.",
    _config_remedy(CompilerPart.AOT_AUTOGRAD, "_functorch", "donated_buffer", False),
    otherwise=_DOUBLE_BACKWARD,
)
# Each key is a regular expression that is searched for in the error and its traceback.
BY_MESSAGE = {
    # Upstream: https://github.com/pytorch/pytorch/issues/196227
    r"'(float|int|bool)' object has no attribute 'meta'": Fault(
        "float-object-has-no-attribute-meta",
        "DDPOptimizer cannot pass a Python number between its pieces. Compile with dynamic=False, "
        "or set torch._dynamo.config.optimize_ddp = False.",
    ),
    # Upstream: https://github.com/pytorch/pytorch/issues/173123
    r"guessed its metadata incorrectly": Fault(
        "we-guessed-its-metadata-incorrectly",
        "Inside the compiled code, detach every DTensor output that the loss does not use.",
    ),
    # Upstream: https://github.com/pytorch/pytorch/issues/143580
    r"expect_autograd_hooks_": Fault(
        "expect_autograd_hooks_-internal-assert-failed",
        "With static_graph=True, keep the first micro-batch of the run out of no_sync(), or drop "
        "static_graph.",
    ),
    # Upstream: https://github.com/pytorch/pytorch/issues/43259
    r"Expected to have finished reduction": Fault(
        "expected-to-have-finished-reduction-in-the-prior-iteration",
        "Some parameter got no gradient. Pass find_unused_parameters=True to DDP, or freeze it.",
    ),
    r"First bucket should be smaller": Fault(
        "first-bucket-should-be-smallerequal-to-other-buckets", "Give DDP bucket_cap_mb=1 or more."
    ),
    r"not compatible with C\+\+ DDP Reducer": Fault(
        "compiled-autograd-is-not-compatible-with-c-ddp-reducer",
        'Set torch._dynamo.config.optimize_ddp = "python_reducer" before DDP(...).',
    ),
    # The same error is reported in https://github.com/huggingface/accelerate/issues/3991
    r"^Unsupported.*(set_runtime_stats_and_log|_pre_forward.*distributed\.py)": Fault(
        "unsupported-method-call-set_runtime_stats_and_log",
        "Compile inside the wrapper: model.compile(fullgraph=True), and then DDP(model).",
    ),
    # Upstream: https://github.com/pytorch/pytorch/pull/181924
    r"^Unsupported.*disable.*fsdp": Fault(
        "call-to-torch_dynamodisable",
        "FSDP's hooks break the graph. Ask for fullgraph=True for each block, not for the model.",
    ),
    r"FSDP with use_orig_params": Fault(
        "fsdp-with-use_orig_paramsfalse", "Give FSDP use_orig_params=True."
    ),
    r"already managed by another FSDP group": Fault(
        "shared-with-a-parameter-already-managed-by-another-fsdp-group",
        "Keep the modules that share a weight in one fully_shard group.",
    ),
    # Upstream: https://github.com/pytorch/pytorch/issues/183207
    r"_foreach_\S+ got mixed torch.Tensor and DTensor": Fault(
        "got-mixed-torchtensor-and-dtensor",
        "Give the optimizer one group for DTensors and one for plain tensors.",
    ),
    r"Cannot distribute a DTensor with device mesh": Fault(
        "cannot-distribute-a-dtensor-with-device-mesh",
        "Call parallelize_module before fully_shard.",
    ),
    r"not supported with stage modules that have used torch.compile": _ZERO_BUBBLE,
    r"pipelining/.*compiled with non-empty donated buffers": _ZERO_BUBBLE,
    r"support double backward|create_graph=True.*non-empty donated buffers": _DOUBLE_BACKWARD,
    r"compiled with non-empty donated buffers": _DONATED_BUFFERS,
    r"Could not guard on data-dependent expression": Fault(
        "could-not-guard-on-data-dependent-expression",
        "The code branches on a size that was read from a tensor. Remove the branch: operators "
        "take empty tensors. If the condition always holds, state it with torch._check.",
    ),
    r"Mixing fake modes NYI": Fault(
        "mixing-fake-modes-nyi", "Compile the blocks, and leave a parallelized embedding outside."
    ),
    # Upstream: https://github.com/pytorch/pytorch/issues/101107
    r"(Unexpected|Missing) key.*_orig_mod\.": Fault(
        "_orig_mod-in-the-keys-of-a-checkpoint",
        "Save and load with torch.distributed.checkpoint.state_dict's get_model_state_dict and "
        "set_model_state_dict, or compile in place with model.compile().",
    ),
    # See also https://github.com/huggingface/transformers/issues/35838
    r"unexpected keyword argument 'num_items_in_batch'": Fault(
        "unexpected-keyword-argument-num_items_in_batch",
        "Give Trainer the plain model, and set torch_compile=True in its arguments.",
    ),
}

SKIPPED_COLLECTIVE = Fault(
    "training-hangs-with-no-error",
    "A rank is waiting in a collective that the others have not reached. Move every barrier, "
    "all-reduce and forward pass of a wrapped model out of code that only some ranks run.",
)
SLOW_COMPILE = Fault(
    "training-hangs-with-no-error", "The job was still compiling. Raise the timeout."
)
STARTED_APART = Fault(
    "replicas-start-with-different-weights",
    "Give every rank the same seed before the model is built, or broadcast its weights "
    "from rank 0.",
)
SYNC_TOO_LATE = Fault(
    "ranks-drift-apart-with-gradient-accumulation",
    "DDP decides in the forward pass whether to all-reduce. Put no_sync() around both passes of "
    "every micro-batch but the last, or set require_backward_grad_sync before the forward pass.",
)
NOT_REDUCED = Fault(
    "gradients-are-not-synchronised-between-ranks",
    "Nothing averages this gradient over the ranks. Put its module inside DDP or FSDP, and call "
    "the wrapper, not the module in it.",
)
# Upstream: https://github.com/pytorch/pytorch/issues/190758
REDRAWN_MASK = Fault(
    "wrong-gradients-with-activation_memory_budget-and-dropout",
    "The backward pass draws new random numbers. Leave activation_memory_budget at 1.0, and save "
    "memory with torch.utils.checkpoint, which replays them.",
    _config_remedy(CompilerPart.AOT_AUTOGRAD, "_functorch", "activation_memory_budget", 1.0),
)
# Upstream: https://github.com/pytorch/pytorch/issues/179804
BACKWARD_AUTOCAST = Fault(
    "a-float32-region-gets-bf16-gradients-under-compile",
    "The compiled backward pass runs under autocast, so a float32 region gets bf16 or fp16 "
    "gradients. Turn off backward_pass_autocast before compiling.",
    _config_remedy(CompilerPart.AOT_AUTOGRAD, "_functorch", "backward_pass_autocast", "off"),
)
# DDP has divided the gradient first since https://github.com/pytorch/pytorch/pull/61814
SHARED_SPARSE_GRADIENT = Fault(
    "a-sparse-embedding-shrinks-other-gradients-without-compile",
    "Here it is the run without compile that is wrong: DDP divides a sparse gradient in place, and "
    "other layers share its memory. Multiply the embedding's output by 1.",
    is_compilers_fault=False,
)
# Upstream: https://github.com/pytorch/pytorch/issues/131794
ZERO_FOR_NONE = Fault(
    "an-unused-head-decays-under-compile",
    "An output that the loss ignores gives its weights zeros where eager gives None. Do not return "
    "it, or freeze those weights.",
)
COMPILED_ELSEWHERE = Fault(
    "only-validation-is-compiled",
    "Graphs were compiled, but training does not go through them. Call what torch.compile returned "
    "in the training loop, or compile in place with model.compile().",
)
# Upstream: https://github.com/pytorch/pytorch/issues/150915 and
# https://github.com/pytorch/pytorch/issues/140416. The advice about nn.Sequential can go when torch
# 2.14 is the oldest supported release.
NO_FRAME = Fault(
    "torchcompile-does-nothing",
    "Compile before wrapping, and call the wrapper in training. Use model.compile(), or for a bare "
    "nn.Sequential before torch 2.14, DDP(torch.compile(model)).",
)
SIDE_EFFECT = Fault(
    "mutating-a-variable-from-outside-the-scope-of-this-hop",
    "A checkpointed block changes something outside itself, as transformers' layers do. Set "
    "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True, or compile each "
    "block before it is checkpointed.",
)
NO_GPU = Fault(
    "a-script-needs-a-gpu-and-the-machine-has-none",
    "The script's last output mentions a GPU, and this machine has none that works. Check with "
    "--device cpu to run the script with CUDA emulated on the CPU.",
)
UNKNOWN = Fault("results-differ-only-with-compile", "")
# Upstream: https://github.com/pytorch/pytorch/issues/144344
STALE_CACHE = Fault(
    "a-stale-compile-cache-gives-wrong-gradients",
    "A stale entry in the compile cache is the cause, and it also affects the script when you "
    "launch it yourself. Delete the cache (TORCHINDUCTOR_CACHE_DIR, by default "
    "torchinductor_$USER in the temporary folder).",
    (CompilerPart.CACHE, NO_CACHE),
)
REUSED_GRAPH = Fault(
    "a-changing-python-float-keeps-an-old-value",
    "The compile cache hands back a graph that this same run compiled for other values, so "
    "deleting the cache does not help.",
)
# Upstream: https://github.com/pytorch/pytorch/issues/117758
LATE_HOOK = Fault(
    "a-hook-added-after-compilation-never-runs",
    "Compiled code never calls such a hook. Register it before the first forward pass.",
    _config_remedy(CompilerPart.DYNAMO, "_dynamo", "skip_nnmodule_hook_guards", False),
)
RECOMPILE_LIMIT = Fault(
    "torch_dynamo-hit-configrecompile_limit",
    "Keep the value that the guard reads in a tensor, and update it outside forward, or compile "
    "with dynamic=True if it is a size. If it takes only a few values, raise "
    "torch._dynamo.config.recompile_limit.",
)
LAPSED = Fault(
    "torch_dynamo-hit-configrecompile_limit",
    "Make sure that every step calls the compiled model, and that no set_stance turns it off.",
)
OUT_OF_STEP = Fault(
    "ranks-fall-out-of-step-oppreamblelength-opnbytes",
    "Every rank must make the same collective calls in the same order. Skip a batch on all ranks "
    "or on none, and give them equal numbers of batches, or use DDP's join().",
)
UNINITIALISED = Fault(
    "weights-are-uninitialised-after-to_empty",
    "After to_empty, initialise or load every parameter and buffer, as reset_parameters() does.",
)
NEVER_COMPILED = Fault(
    "torchcompile-does-nothing",
    "Call torch.compile and train with what it returns, and make sure that TORCHDYNAMO_DISABLE and "
    "TORCH_COMPILE_DISABLE are not set.",
)


def _old_float(run: Recording, step: int) -> Fault | None:
    """Suspect a Python float on which Inductor had recompiled by that step.

    Upstream: https://github.com/pytorch/pytorch/issues/194976
    """
    guards = (one.reason for facts in run.ranks for one in facts.recompiles if one.step <= step)
    found = next(filter(None, (re.match(r"(\S+) == -?\d*\.\d", guard) for guard in guards)), None)
    if not (found and "inductor" in run.backends):
        return None
    return Fault(
        "a-changing-python-float-keeps-an-old-value",
        f"Compiled code keeps an old value of the Python float {found[1]}, even if the compile "
        f"cache starts empty. Pass that value as a tensor.",
        (CompilerPart.INDUCTOR, CompilerChange(floats_as_tensors=True)),
        at=Cause(),
    )


def was_compiling(failures: Sequence[Failure]) -> bool:
    """Return whether some rank was inside the compiler when the run timed out."""
    stacks = (failure.story.partition("\n\n")[0] for failure in failures)
    return any(re.search(r"convert_frame\.py|_inductor/compile_fx\.py", stack) for stack in stacks)


_MISMATCHED = re.compile(r"op\.preamble\.length <= op\.nbytes.*|[Mm]ismatch between collectives.*")


def out_of_step(failures: Sequence[Failure]) -> str | None:
    """Return the backend's message if the ranks were in different collectives or one had ended."""
    if not failures or failures[0].state != "failed":
        return None
    if found := _MISMATCHED.search(f"{failures[0].summary}\n{failures[0].story}"):
        return found[0].strip().rstrip(".")[:300]
    if lost_a_peer(failures[0]) and any(failure.state == "finished" for failure in failures):
        return re.sub(r"^.*?\] +| \[.*|\. .*", "", failures[0].summary.partition("\n")[0])
    return None


def recognise(
    decision: Decision, evidence: Evidence, *, same_forward: bool, is_script: bool
) -> Fault | None:
    """Return the known fault that matches a failed check, if there is one.

    `same_forward` says whether the two runs' losses agree at the step of a mismatch.
    """
    if decision.obstacle:
        return UNINITIALISED if decision.obstacle.kind is Obstacle.UNINITIALISED else None
    if out_of_step(decision.failures):
        return OUT_OF_STEP
    if decision.verdict == "error":
        first = decision.failures[0]
        text = " ".join(f"{first.summary} {first.story}".split())
        return next((f for pattern, f in BY_MESSAGE.items() if re.search(pattern, text)), None)
    if decision.verdict == "timeout":
        return SLOW_COMPILE if was_compiling(decision.failures) else _hang(decision.failures)
    if decision.verdict == "not_compiled":
        return _not_compiled(evidence.compiled_run, decision.eager_ranks[0], is_script)
    culprit, eager_run = decision.culprit, evidence.eager_run
    if culprit and eager_run and culprit.step <= len(eager_run.steps):
        # In a comparison with one process, gradients that were never averaged first show up as
        # wrong gradients. Use the difference between the replicas, which identifies the fault.
        replicas = (row for row in evidence.eager_comparisons if row.kind == "replica")
        apart = first_finding(row for row in replicas if row.step == culprit.step)
        is_apart = evidence.has_reference and apart and culprit.kind == "gradient"
        return _mismatch(
            apart if apart and is_apart else culprit, evidence, eager_run, same_forward
        )
    return None


def _hang(failures: Sequence[Failure]) -> Fault | None:
    """Recognise a skipped collective by the ranks' stacks at the timeout."""
    stacks = [failure.story.partition("\n\n")[0] for failure in failures]
    innermost = [stack.splitlines()[1:3] for stack in stacks]
    waiting = r"distributed_c10d\.py|parallel/distributed\.py|_engine_run_backward|collectives\.py"
    places = {stack.partition("\n")[2] for stack in stacks}
    # A collective was skipped if all ranks wait, but in different places. A rank that is merely
    # slow is not waiting, so it does not match.
    stuck = all(re.search(waiting, "".join(lines)) for lines in innermost if lines)
    return SKIPPED_COLLECTIVE if stuck and len(places) > 1 else None


def _not_compiled(compiled_run: Recording, rank: int, is_script: bool) -> Fault | None:
    """Work out why `rank` trained without compiled code."""
    breaks, gave_up = compiled_run.ranks[rank].breaks, compiled_run.ranks[rank].gave_up
    if gave_up:
        return RECOMPILE_LIMIT if gave_up.limit else LAPSED
    if any("use_orig_params" in found.reason for found in breaks):
        return BY_MESSAGE["FSDP with use_orig_params"]
    if any("Mutating a variable" in found.reason for found in breaks):
        return SIDE_EFFECT
    if any(step.conditions.backends for step in compiled_run.steps[-1]):
        return COMPILED_ELSEWHERE
    if breaks and not (is_script or compiled_run.ranks[rank].uses_ddp):
        return None  # The fix below is about DDP, and only a script also gets its own stack's.
    fault, seen = NO_FRAME if breaks else NEVER_COMPILED, compiled_run.compilations[rank]
    if not (is_script and (page := page_for(seen.stack))):
        return fault
    recipe = (
        f"The recipe for {seen.stack} (page {page.recipe}): "
        f"{page.rule.format(blocks=seen.blocks or 'blocks')} "
        f"`compile-cookbook advise` finds the lines for this script."
    )
    return replace(fault, fix=f"{recipe} If the script already calls torch.compile: {fault.fix}")


def _mismatch(
    culprit: Comparison, evidence: Evidence, eager_run: Recording, same_forward: bool
) -> Fault | None:
    """Return the known fault that explains the failed comparison `culprit`, if any."""
    have, want = (
        run.steps[culprit.step - 1][culprit.rank] for run in (evidence.compiled_run, eager_run)
    )
    if culprit.kind == "replica":
        if started_apart(eager_run.steps):
            return STARTED_APART
        held = (want.before or want.weights).get(culprit.name)
        if not (held and any(row.failed for row in evidence.eager_comparisons)):
            return None
        if held.layout.wrapper == "DDP" and want.conditions.sync_was_off:
            return SYNC_TOO_LATE
        return None if held.layout.wrapper == "DTensor" else NOT_REDUCED
    if any(row.failed and row.step <= culprit.step for row in evidence.eager_comparisons) and (
        evidence.has_reference
    ):
        return None  # The faults below need compile.
    if hooks := list(
        dict.fromkeys(h for c in evidence.compiled_run.compilations for h in c.late_hooks)
    ):
        added = (f"The hook at {h.where} was added to {h.module or 'the model'}" for h in hooks[:4])
        late = " ".join(f"{text} after compilation." for text in added)
        only = Cause(module=hooks[0].module, where=hooks[0].where) if len(hooks) == 1 else Cause()
        return replace(LATE_HOOK, fix=f"{late} {LATE_HOOK.fix}", at=only)
    if culprit.kind == "update":
        own, eager = (step.gradients.get(culprit.name) for step in (have, want))
        return ZERO_FOR_NONE if own and own.values and eager and not eager.values else None
    if culprit.kind == "gradient" and same_forward:
        seen = have.conditions
        if seen.has_sparse_embedding and round(culprit.scale or 0, 2) == len(eager_run.ranks):
            return SHARED_SPARSE_GRADIENT
        if seen.drew_random and seen.memory_budget < 1:
            return REDRAWN_MASK
    if culprit.kind == "gradient" and Event.FLOAT32_REGION in evidence.compiled_run.events:
        return BACKWARD_AUTOCAST
    return _old_float(evidence.compiled_run, culprit.step)
