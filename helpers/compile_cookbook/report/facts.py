"""The wording that the HTML and the text report share."""

from collections.abc import Callable, Sequence

from ..core.formats.results import RankFacts, ResultData
from ..core.system.text import printable
from .sentences import cause, sandbox
from .sentences.verdict import count


def outcome(result: ResultData) -> str:
    """Such as `pass, with 1 warning`."""
    return result.verdict + f", with {count(len(result.warnings), 'warning')}" * bool(
        result.warnings
    )


def heading(result: ResultData) -> str:
    return f"{printable(result.name)}: {outcome(result)}"


def setup(result: ResultData) -> str:
    """What a script never got as far as showing is `unknown`, and is left out."""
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
    if facts.optimize_ddp is None:
        return ""
    pieces = [len(split) for split in facts.splits if len(split) > 1]
    split = f"split into {' and '.join(map(str, pieces))} pieces" if pieces else "no graph split"
    return f"optimize_ddp={facts.optimize_ddp} on the rank, {split}"


def summary(result: ResultData) -> dict[str, str]:
    """The lines of a report's table. A run that recorded no step has none of them."""
    recorded = [facts for facts in result.ranks if facts.losses]
    if not recorded:
        return {}
    ends = [[x for facts in recorded if (x := facts.losses[i]) is not None] for i in (0, -1)]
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
        "Loss": " to ".join(f"{sum(losses) / len(losses):.3f}" for losses in ends if losses),
        "Checkpoint": recorded[0].checkpoint,
    }
    if result.checklist:  # It says the same. Only older files have no checklist.
        del lines["Compiled"], lines["Checkpoint"]
    return {label: text for label, text in lines.items() if text}


def advice(result: ResultData) -> dict[str, str]:
    found = result.cause
    part = (
        found
        and f"{found.part or 'Not found'}. It {'; '.join(cause.trials(found))}.".removesuffix(
            " It ."
        )
    )
    lines = {"Part": part, "Fix": result.fix, "See": result.troubleshooting}
    return {label: text for label, text in lines.items() if text}


def warnings(result: ResultData) -> list[tuple[str, str]]:
    lines = ((w.message, w.fix, w.troubleshooting) for w in result.warnings)
    if result.checklist:  # It has the warnings among its lines.
        return []
    return [pair for texts in lines for pair in zip(("Warning", "Fix", "See"), texts, strict=True)]


def files(result: ResultData) -> dict[str, str]:
    return sandbox.lines(result.files, result.network)


def labelled_lines(result: ResultData) -> list[tuple[str, str]]:
    lines = {**summary(result), "Run": setup(result), **files(result)}
    notes = (("Note", note) for note in result.notes)
    return [*advice(result).items(), *warnings(result), *lines.items(), *notes]


def compiler_events(result: ResultData) -> list[str]:
    """Graph breaks and recompiles, each once however many ranks had it."""
    lines = [
        f"Break at {b.where}{f', which leaves {b.left_eager} eager' if b.left_eager else ''}: "
        f"{b.reason}"
        for facts in result.ranks
        for b in facts.breaks
    ]
    lines += [
        f"Recompile of {r.function} at step {r.step}: {r.reason}"
        for facts in result.ranks
        for r in facts.recompiles
    ]
    return list(dict.fromkeys(lines))


def worst_by_kind(result: ResultData) -> list[list[str]]:
    """A table: the kind, its error, its allowance and its place."""
    table = []
    for kind in dict.fromkeys(row.kind for row in result.worst):
        row = max((row for row in result.worst if row.kind == kind), key=lambda row: row.ratio)
        place = f"{'' if kind == 'loss' else row.name + ', '}step {row.step}, rank {row.rank}"
        table.append([kind, row.problem or f"{row.error:.1e}", f"{row.allowance:.1e}", place])
    return table
