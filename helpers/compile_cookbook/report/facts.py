"""The wording that the HTML and the text report share."""

from collections.abc import Callable, Sequence

from ..core.formats.results import RankFacts, ResultData
from ..core.system.text import printable
from .sentences import cause, sandbox
from .sentences.verdict import count


def outcome(result: ResultData) -> str:
    """Return the verdict and the number of warnings, such as `pass, with 1 warning`."""
    warned = f", with {count(len(result.warnings), 'warning')}" if result.warnings else ""
    worse = f", {'but' if result.verdict == 'pass' else 'and'} worse than the baseline"
    return f"{result.verdict}{warned}{worse if result.regressions else ''}"


def heading(result: ResultData) -> str:
    return f"{printable(result.name)}: {outcome(result)}"


def setup(result: ResultData) -> str:
    """Describe the run's settings, leaving out any that a script stopped too early to show."""
    if result.recipe == "compare":  # Its checklist describes each of its two runs.
        return f"{count(result.steps, 'step')} of each line could be compared"
    mode = "" if result.mode == "default" else f" ({result.mode})"
    group = result.dist_backend and result.device != "xla"
    parts = [
        f"{result.world_size} × {result.device}{f' over {result.dist_backend}' if group else ''}",
        f"{result.backend}{mode}",
        f"optimize_ddp={result.optimize_ddp}",
        result.precision,
        count(result.steps, "step"),
        f"torch {result.versions.get('torch', 'unknown')}",
    ]
    if result.device == "unknown":
        parts = [count(result.world_size, "rank"), parts[1], parts[-1]]
    return ", ".join(part for part in parts if part != "unknown")


def per_rank(ranks: Sequence[RankFacts], describe: Callable[[RankFacts], str]) -> str:
    """Describe each rank, or give one description if it is the same for all of them."""
    texts = [describe(facts) for facts in ranks]
    if len(set(texts)) == 1:
        return texts[0]
    return "; ".join(f"rank {rank}: {text}" for rank, text in enumerate(texts))


def compiled(facts: RankFacts) -> str:
    return (
        f"{count(facts.graphs, 'graph')} ran with {facts.compiled_share:.0%} of the parameters, "
        f"{count(len(facts.breaks), 'graph break')}, "
        f"{count(len(facts.recompiles), 'recompile')} after step 1"
    )


def _split(facts: RankFacts) -> str:
    """Say whether DDPOptimizer split this rank's graphs, and into how many pieces."""
    if facts.optimize_ddp is None:
        return ""
    pieces = [len(split) for split in facts.splits if len(split) > 1]
    split = f"split into {' and '.join(map(str, pieces))} pieces" if pieces else "no graph split"
    return f"optimize_ddp={facts.optimize_ddp} on the rank, {split}"


def summary(result: ResultData) -> dict[str, str]:
    """Return the labelled lines that summarise the run, or none if it recorded no step."""
    recorded = [facts for facts in result.ranks if facts.losses]
    if not recorded:
        return {}
    first_and_last = [
        [x for facts in recorded if (x := facts.losses[i]) is not None] for i in (0, -1)
    ]
    size, mesh = recorded[0].group_size, recorded[0].mesh
    group = f"a process group of {size}" if size else "no process group"
    lines = {
        "Nesting": per_rank(result.ranks, lambda facts: facts.nesting or "not recorded"),
        "Compiled": per_rank(result.ranks, compiled),
        "DDP": per_rank(result.ranks, _split) if recorded[0].uses_ddp else "",
        "Ranks": (
            f"{group}{f', mesh {mesh}' if mesh else ''}; parameters held: "
            f"{per_rank(result.ranks, lambda facts: f'{facts.held_share:.1%}')}"
        ),
        "Loss": " to ".join(
            f"{sum(losses) / len(losses):.3f}" for losses in first_and_last if losses
        ),
        "Checkpoint": recorded[0].checkpoint,
    }
    # The checklist already covers these two lines. Only older files have no checklist.
    if result.checklist:
        del lines["Compiled"], lines["Checkpoint"]
    return {label: text for label, text in lines.items() if text}


def advice(result: ResultData) -> dict[str, str]:
    """Return the lines that say what causes a failure and how to fix it."""
    explanation = ""
    if found := result.cause:
        if found.part:
            explanation = f"The fault was traced to {found.part}."
        else:
            explanation = "The fault could not be traced to one part of the compiler."
        if trials := cause.trials(found):
            explanation += f" The check {'; '.join(trials)}."
    lines = {"Cause": explanation, "Fix": result.fix, "See": result.troubleshooting}
    return {label: text for label, text in lines.items() if text}


def warnings(result: ResultData) -> list[tuple[str, str]]:
    lines = ((w.message, w.fix, w.troubleshooting) for w in result.warnings)
    # The checklist already includes the warnings.
    if result.checklist:
        return []
    return [pair for texts in lines for pair in zip(("Warning", "Fix", "See"), texts, strict=True)]


def files(result: ResultData) -> dict[str, str]:
    return sandbox.lines(result.files, result.network)


def findings(result: ResultData) -> list[tuple[str, str]]:
    """Return the labelled lines that a card shows under its checklist."""
    notes = (("Note", note) for note in result.notes)
    return [*advice(result).items(), *warnings(result), *files(result).items(), *notes]


def worst_by_kind(result: ResultData) -> list[list[str]]:
    """Return a row for the worst tensor of each kind: its kind, error, tolerance and place."""
    table = []
    for kind in dict.fromkeys(row.kind for row in result.worst):
        row = max((row for row in result.worst if row.kind == kind), key=lambda row: row.ratio)
        place = f"{'' if kind == 'loss' else row.name + ', '}step {row.step}, rank {row.rank}"
        table.append([kind, row.problem or f"{row.error:.1e}", f"{row.allowance:.1e}", place])
    return table
