"""The sentences of `advise`."""

from dataclasses import fields

from ...core.formats.advice import AdviceData, Breakdown, Candidate, Row, gain_of, is_for_debugging
from ...core.formats.results import ResultData
from ...core.formats.timings import quartiles, spread
from .verdict import count

_TITLES = {
    Candidate.AS_WRITTEN: "as written",
    Candidate.MODEL: "the model, in place",
    Candidate.BLOCKS: "each block, in place",
    Candidate.FRAMEWORK: "the framework's switch",
    Candidate.INSIDE_DDP: "DDP(torch.compile(model))",
    Candidate.AROUND_DDP: "torch.compile(DDP(model))",
    Candidate.NO_COMPILE: "without compile",
    Candidate.FULLGRAPH: "fullgraph=True",
    Candidate.DYNAMIC: "dynamic=True",
    Candidate.ATTENTION: "plain attention",
    Candidate.BUCKETS: "DDP buckets of {} MiB",
    Candidate.FUSED: "a fused optimizer",
    Candidate.COMPILED_OPTIMIZER: "a compiled optimizer",
    Candidate.BUCKET_VIEWS: "DDP bucket views",
    Candidate.LOSS: "a compiled loss",
    Candidate.REDUCE_OVERHEAD: "CUDA graphs",
    Candidate.MAX_AUTOTUNE: "autotuned kernels",
}
_ACTIONS = {
    Candidate.AS_WRITTEN: "",
    Candidate.MODEL: "compile the model in place",
    Candidate.BLOCKS: "compile each block in place",
    Candidate.FRAMEWORK: "turn on the framework's own compile",
    Candidate.NO_COMPILE: "leave compile out",
}
PARTS = {
    "compiled": "Compiled code",
    "eager": "Eager code",
    "communication": "Communication, not overlapped",
    "optimizer": "The optimizer",
    "data": "Waiting for data",
    "loop": "The rest of the loop",
}
NOT_TIMED_UNDER_EMULATION = (
    "Nothing was timed, because CUDA was emulated on the CPU. Run advise on the GPUs to learn "
    "whether compiling pays."
)
TIMED_UNDER_EMULATION = (
    "CUDA was emulated, so these times say nothing about a GPU. The emulation also slows each "
    "eager operation a little, which favours compile."
)


def title(candidate: Candidate, bucket_megabytes: int) -> str:
    return _TITLES[candidate].format(bucket_megabytes)


def why_kept(change: Candidate) -> str:
    saved = "saves a recompile" if change is Candidate.DYNAMIC else "shortens that part"
    return f"because it {saved}, although the whole step was not measurably faster"


def checked_in_full(result: ResultData, *, has_patch: bool) -> str:
    subject = "The patch was applied to a copy, which" if has_patch else "The script"
    steps = count(result.steps, "step")
    if result.verdict == "not_compiled":
        return (
            f"{subject} trains correctly over {steps}. Nothing in it is compiled, so the verdict "
            f"of `compile-cookbook check` is not_compiled."
        )
    return f"{subject} passes `compile-cookbook check` over {steps}."


def in_one_process(error: str) -> str:
    if error:
        return f"It could not be tried in one process, where the script fails without it: {error}"
    return "It also runs in one process."


def timed_run_failed(error: str) -> str:
    return f"The timed run, which is longer, failed. Compile may not be the cause: {error}"


def other_backend(backend: str) -> str:
    return (
        f"Everything ran with the {backend} backend, which is for debugging. The patch uses "
        f"Inductor, which was neither checked nor timed, so run advise without --backend too."
    )


def fails_alone(error: str) -> str:
    return f"With this patch, the script no longer runs in one process: {error}"


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _what_to_do(advice: AdviceData) -> str:
    kept = [row for row in advice.orders if row.kept]
    if not advice.own_compiles and len(kept) > 1 and kept[-1].has_no_compile:
        changes = [row.name for row in kept if row.candidate is not Candidate.NO_COMPILE]
        return f"use {_listed(changes)}, without compile"
    first = [_ACTIONS[row.candidate] for row in kept if row.candidate in _ACTIONS]
    rest = [row.name for row in kept if row.candidate not in _ACTIONS]
    return ", and ".join(filter(None, [*first, f"use {_listed(rest)}" if rest else ""]))


def _hardware(advice: AdviceData) -> str:
    return (
        "on these CPUs"
        if advice.device == "cpu"
        else f"on {'this GPU' if advice.world_size == 1 else 'these GPUs'}"
    )


def _speeds(ratios: list[float]) -> list[float]:
    return [1 / ratio for ratio in ratios]


def headline(advice: AdviceData) -> str:
    best, where, parts = advice.best, _hardware(advice), advice.original.breakdown
    where += f", with {advice.backend}," if is_for_debugging(advice.backend) else ""
    if not best:
        return "nothing that was tried passes" if advice.orders else "the time budget ran out"
    if advice.finding == "faster" and advice.confirmation:
        speed = quartiles(_speeds(advice.confirmation.ratios))[1]
        return f"a step is {speed:.2f} times as fast {where} if you {_what_to_do(advice)}"
    if advice.finding == "waits for data" and parts:
        return (
            f"a step waits for data {parts.share('data'):.0%} of the time, so compile cannot help"
        )
    if advice.finding == "within the noise":
        return f"any gain is within the noise {where}".rstrip(",")
    if advice.finding == "no gain":
        return f"nothing that was tried makes it faster {where}".rstrip(",")
    if not best.patch:
        return "it passes as written, and its speed is not known"
    return f"the patch for {best.name} passes, but its gain is not known"


def introduction(advice: AdviceData, best: Row) -> str:
    """Return the sentence that comes before the patch, or says that none is needed."""
    if not best.patch:
        return "Keep the script as it is."
    if advice.finding is None and advice.own_compiles:  # An older file's patch only adds lines.
        return f"Turn off the compile at {', '.join(advice.own_compiles)}, and make this change:"
    if advice.finding == "faster" and advice.rehearsal:
        return "Make this change, but time it on your GPUs first, because CUDA was emulated:"
    if advice.finding == "faster":
        return "Make this change:"
    if advice.finding in ("not timed", None):
        return "To try it, make this change:"
    if not advice.original.trains_correctly and advice.original.verdict:
        return "The script does not pass as it is written. It passes with this change:"
    return (
        "No gain was shown here. If you want to measure it on other hardware, this is the change:"
    )


def _first_step(advice: AdviceData, best: Row) -> float | None:
    """Only the first row with each placement starts with an empty compile cache."""
    rows = {row.name: row for row in advice.orders}
    while best.first_step is None and best.builds_on:
        best = rows[best.builds_on]
    return best.first_step


def speed(advice: AdviceData, best: Row) -> list[str]:
    """Say what the advised patch does to the speed, and when compiling has paid for itself."""
    if advice.rehearsal and not advice.eager.first_step:
        return [NOT_TIMED_UNDER_EMULATION]
    if best.has_no_compile and not best.patch:
        return [TIMED_UNDER_EMULATION] if advice.rehearsal else []
    lines, again = [], advice.confirmation
    ratios = best.ratios_to(advice.original) if advice.original.seconds else best.ratios
    if again and again.ratios:
        lines.append(
            f"With the patch, a step is {spread(_speeds(again.ratios))} times as fast as without "
            f"it. That is the median of {count(len(again.ratios), 'comparison')}, with the "
            f"quartiles in brackets. They come from {count(len(again.seconds), 'new run')} with "
            f"the patch and as many without it."
        )
    elif gain_of(ratios) == "not timed":
        return ["Whether compiling pays for itself is not known, since it was not timed."]
    else:
        subject, other = ("With the patch", "without it") if best.patch else ("As written", "eager")
        other = other if advice.original.seconds else "eager"
        shown = ratios if best.patch else best.ratios
        lines.append(
            f"{subject}, a step was {spread(_speeds(shown))} times as fast as {other}. That is the "
            f"median of {count(len(shown), 'comparison')} between two runs, with the quartiles in "
            f"brackets."
        )
    if advice.finding in ("faster", None) and not best.has_no_compile:
        steps = best.pays_after(advice.original, _first_step(advice, best))
        if steps:
            lines.append(f"After {steps:,} steps, it has saved as much time as compiling took.")
    return [*lines, TIMED_UNDER_EMULATION] if advice.rehearsal else lines


def why_compile_is_left_out(eager: Breakdown, compiled: Breakdown) -> str:
    return (
        f"Compile does not pay here. The forward and backward passes take "
        f"{1e3 * (compiled.compiled + compiled.eager):,.1f} ms with compile and "
        f"{1e3 * eager.eager:,.1f} ms without it. Waiting for other ranks takes "
        f"{1e3 * compiled.communication:,.1f} ms with compile and "
        f"{1e3 * eager.communication:,.1f} ms without it. These times come from only a few steps, "
        f"so they are rough."
    )


def what_holds_it_back(advice: AdviceData, parts: Breakdown) -> str:
    """Explain the largest part of the step, once the best patch is applied."""
    original = advice.original.breakdown or parts
    if advice.waits_for_data:
        return (
            f"The script waits for its DataLoader during {original.share('data'):.0%} of a step. "
            f"Compile cannot help with that. Raise num_workers, or make samples cheaper to load."
        )
    largest = max((field.name for field in fields(parts)), key=parts.share)
    share = f"{parts.share(largest):.0%} of the step"
    uncompiled = " That is the code outside the compiled modules, and what graph breaks leave out."
    return {
        "compiled": f"Compiled code takes {share}, so any further gain must come mostly from the "
        "model's own computation. Compile speeds up sequences of small operations, but does "
        "little for large matrix products and convolutions.",
        "eager": f"Eager code takes {share}." + (uncompiled if parts.compiled else ""),
        "communication": f"Waiting for other ranks takes {share}. Compile cannot shorten that. A "
        "larger batch, gradient accumulation or a faster network would.",
        "optimizer": f"The optimizer takes {share}. Compiling the model does not shorten that.",
        "data": f"Waiting for data takes {share}. Compile cannot help with that.",
        "loop": f"The rest of the loop takes {share}. That is the time outside the model and the "
        "optimizer, such as logging or loading data without a DataLoader. Compile cannot help "
        "with that.",
    }[largest]
