"""How a result looks at a glance: its badge, and what the order costs.

Every card and table takes its colour from here, so that green always means "use this".
"""

from dataclasses import dataclass

from ..core.formats.results import Note, ResultData, WarningKind
from .sentences.verdict import count, error_start

# White text has enough contrast on each of these.
COLOURS = {
    "use": "#1a7f37",
    "works": "#3b6ea5",
    "warning": "#9a6700",
    "fails": "#cf222e",
    "unknown": "#6e7781",
}
_KINDS = {"not_compiled": "warning", "inconclusive": "unknown", "unsupported": "unknown"}

_WARNINGS = {
    WarningKind.LITTLE_COMPILED: "Less than half of the model is compiled.",
    WarningKind.LOSS_NOT_FINITE: "The loss is not finite.",
    WarningKind.SAME_BATCHES: "The ranks train on the same batches.",
    WarningKind.NEVER_UPDATED: "Some parameters are never updated.",
    WarningKind.PREFIX_IN_LOAD: "Loading a checkpoint misses some parameters.",
    WarningKind.PREFIX_IN_COPY: "A copy of the model is never updated.",
    WarningKind.CHECKPOINT_DOES_NOT_LOAD: "Its checkpoint does not restore the trained model.",
    WarningKind.GRADIENTS_NOT_TESTED: "Many gradients were too small to test.",
    WarningKind.NOTHING_SHARDED: "Nothing is sharded.",
    WarningKind.DIFFERS_FROM_ONE_PROCESS: "It does not train what one process would.",
    WarningKind.NOT_RESTORED: "Resuming does not restore all of its state.",
    WarningKind.RESUME_FAILS: "It fails when it resumes.",
    WarningKind.SAME_NOISE: "The ranks draw the same noise.",
    WarningKind.SAME_IN_WORKERS: "The loader's workers repeat each other.",
    WarningKind.SAME_EACH_EPOCH: "Each epoch repeats the first.",
    WarningKind.RATES_DIFFER: "The ranks follow different schedules.",
    WarningKind.UNTIED_WEIGHTS: "Tied weights are trained apart.",
    WarningKind.NEVER_CLEARED: "Gradients are never cleared.",
    WarningKind.UPDATES_ROUNDED_AWAY: "Most updates are lost to rounding.",
    WarningKind.RATE_IS_ZERO: "The learning rate reaches 0 before training ends.",
}


@dataclass(frozen=True)
class Badge:
    kind: str  # A key of COLOURS.
    words: str

    @property
    def colour(self) -> str:
        return COLOURS[self.kind]


def badge(
    verdict: str, warnings: int = 0, *, recommended: bool = True, emulated: bool = False
) -> Badge:
    found = _badge(verdict, warnings, recommended)
    return Badge(found.kind, f"{found.words}, CUDA emulated") if emulated else found


def _badge(verdict: str, warnings: int, recommended: bool) -> Badge:
    if verdict != "pass":
        return Badge(_KINDS.get(verdict, "fails"), verdict.replace("_", " "))
    if warnings:
        return Badge("warning", f"pass, with {count(warnings, 'warning')}")
    return Badge("use", "pass") if recommended else Badge("works", "pass, not recommended")


def warning_kinds(result: ResultData) -> list[WarningKind]:
    """List the result's warnings. In an older file, a bad checkpoint was not yet a warning."""
    kinds = [warning.kind for warning in result.warnings]
    if any(facts.checkpoint_loads is False for facts in result.ranks):
        kinds += {WarningKind.CHECKPOINT_DOES_NOT_LOAD} - set(kinds)
    return kinds


def badge_of(result: ResultData) -> Badge:
    if result.regressions and result.verdict == "pass":
        return Badge("fails", "pass, but worse than the baseline")
    warnings, emulated = len(warning_kinds(result)), Note.CUDA_EMULATED in result.note_kinds
    return badge(result.verdict, warnings, recommended=result.recommended, emulated=emulated)


def cost(result: ResultData) -> str:
    """Say what is lost by training in this way.

    nbval compares these sentences, so they hold no figure that can vary from run to run.
    """
    if result.verdict == "pass":
        warnings = (_WARNINGS[kind] for kind in dict.fromkeys(warning_kinds(result)))
        return " ".join([*warnings, _compiled(result)])
    if result.verdict == "error" and result.failures:
        return f"It raises an error: {error_start(result.failures[0])} …"
    if result.verdict == "mismatch":
        also = ", with or without compile" if result.without_compile_too else ""
        return f"It trains with wrong numbers{also}, and raises no error."
    if result.verdict == "not_compiled":
        gave_up = any(facts.gave_up for facts in result.ranks)
        what = "it stops using compiled code" if gave_up else "the model runs eagerly"
        return f"It trains correctly, but {what}."
    if result.verdict == "unsupported":
        return "It did not run here. Its report says what it needs."
    return "It hangs." if result.verdict == "timeout" else "It could not be judged."


def _compiled(result: ResultData) -> str:
    breaks = max((len(facts.breaks) for facts in result.ranks), default=0)
    recompiles = max((len(facts.recompiles) for facts in result.ranks), default=0)
    share = min((facts.compiled_share for facts in result.ranks), default=1.0)
    part = "The whole model" if share > 0.995 else f"{share:.0%} of the model"
    events = count(breaks, "graph break") if breaks else "no graph break"
    if recompiles:
        events += f" and {count(recompiles, 'recompile')}"
    return f"{part} is compiled, with {events}."
