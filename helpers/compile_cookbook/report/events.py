"""A job's graph breaks and recompiles, each listed once, with the most costly first."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..core.formats.results import GraphBreak, RankFacts, Recompile
from .sentences import events as wording
from .sentences.events import Known
from .sentences.verdict import count

SHOWN_IN_A_TERMINAL = 5


@dataclass(frozen=True)
class Event:
    title: str
    code: str
    why: str
    details: list[tuple[str, str]]
    known: Known | None
    link: str
    cost: tuple[int, float]

    def lines(self) -> list[tuple[str, str]]:
        """Return the labelled lines that go under the title and the code."""
        known = self.known or Known("", "")
        fix = f"{known.fix} See {known.page}" if known.page else known.fix
        lines = [("Why", self.why), *self.details, ("PyTorch's page", self.link), ("Fix", fix)]
        return [(label, text) for label, text in lines if text]


def _listed(numbers: Sequence[int]) -> str:
    *first, last = map(str, numbers)
    if len(first) > 4:
        return f"{', '.join(first[:4])} and {len(numbers) - 4} more"
    return f"{', '.join(first)} and {last}" if first else last


def _numbered(noun: str, numbers: Sequence[int]) -> str:
    return f"{noun}{'s' if len(numbers) > 1 else ''} {_listed(numbers)}"


def _on_ranks(numbers: Sequence[int], world_size: int) -> str:
    return "" if len(numbers) == world_size else f", only on {_numbered('rank', numbers)}"


def _break(by_rank: dict[int, list[GraphBreak]], world_size: int) -> Event:
    found = [one for breaks in by_rank.values() for one in breaks]
    first = max(found, key=lambda one: len(one.hints))
    per_step = max((one.per_step for one in found if one.per_step is not None), default=None)
    functions = dict.fromkeys(wording.function_name(b.left_eager) for b in found if b.left_eager)
    often = {None: "", 0: ", not in a usual training step", 1: ", once in a step"}
    title = f"Graph break at {first.where}{often.get(per_step, f', {per_step} times in a step')}"
    title += _on_ranks(list(by_rank), world_size)
    title += f", which leaves {' and '.join(functions)} eager" if functions else ""
    known = wording.about_break(first)
    details = [("PyTorch's reason", first.reason if known else "")]
    details += [("PyTorch's hint", " ".join(first.hints[:2]))]
    # A break that leaves a whole function eager costs more than one that only divides a graph.
    tier = 0 if per_step == 0 else 3 if functions else 2
    why = known.why if known else first.reason
    return Event(title, first.code, why, details, known, first.link, (tier, per_step or 0))


def _recompile(by_rank: dict[int, list[Recompile]], ranks: Sequence[RankFacts]) -> Event:
    slowest = max(by_rank.values(), key=lambda found: sum(one.seconds for one in found))
    first, seconds = slowest[0], sum(one.seconds for one in slowest)
    steps = sorted({one.step for found in by_rank.values() for one in found})
    title = f"Recompile of {wording.function_name(first.function)} at {_numbered('step', steps)}"
    title += f", from {first.where}" if first.where else ""
    title += _on_ranks(list(by_rank), len(ranks))
    title += f", which took {seconds:.1f} s" if seconds >= 0.05 else ""
    known = wording.about_recompile(first)
    why = known.why if known else "Something that the graph relies on has changed."
    # A recompile is paid for once, unless it keeps happening until Dynamo gives up.
    gave_up = any(f.gave_up and f.gave_up.function == first.function for f in ranks)
    guard = [("Guard", wording.guard_of(first) if first.where else first.reason)]
    return Event(title, first.code, why, guard, known, "", (4 if gave_up else 1, seconds))


def guard_pattern(found: Recompile) -> str:
    """Return the guard without its numbers, which differ each time that the same guard fails."""
    return re.sub(r"-?\d+(\.\d+)?(e-?\d+)?", "N", wording.guard_of(found))


def _events(ranks: Sequence[RankFacts]) -> Iterator[Event]:
    breaks = defaultdict[object, dict[int, list[GraphBreak]]](dict)
    recompiles = defaultdict[object, dict[int, list[Recompile]]](dict)
    for rank, facts in enumerate(ranks):
        for one in facts.breaks:
            breaks[one.where, one.kind or one.reason].setdefault(rank, []).append(one)
        for again in facts.recompiles:
            key = again.function, again.where, guard_pattern(again)
            recompiles[key].setdefault(rank, []).append(again)
    yield from (_break(by_rank, len(ranks)) for by_rank in breaks.values())
    yield from (_recompile(by_rank, ranks) for by_rank in recompiles.values())


def ranked(ranks: Sequence[RankFacts]) -> list[Event]:
    return sorted(_events(ranks), key=lambda event: event.cost, reverse=True)


def unlike_ranks(ranks: Sequence[RankFacts]) -> str:
    """Say which ranks compiled different graphs, or return an empty string if none did."""
    alike = defaultdict[tuple[int, tuple[str, ...]], list[int]](list)
    for rank, facts in enumerate(ranks):
        alike[facts.graphs, tuple(facts.graph_digests)].append(rank)
    if len(alike) < 2 or not all(facts.losses for facts in ranks):
        return ""
    if len({graphs for graphs, _ in alike}) > 1:
        parts = (f"{_numbered('rank', r)} ran {count(n, 'graph')}" for (n, _), r in alike.items())
        how = ", and ".join(parts)
    else:
        first, second, *_ = (_numbered("rank", numbers) for numbers in alike.values())
        how = f"those of {first} have other operations than those of {second}"
    return (
        f"The ranks compiled different graphs: {how}. That is expected of pipeline stages. "
        "Otherwise, look for compiled code that depends on the rank or on the shapes of its "
        "batches, because the other ranks wait whenever one of them compiles."
    )


def as_text(ranks: Sequence[RankFacts]) -> list[str]:
    """Return the lines about the most costly events, and say how many more there are."""
    found, lines = ranked(ranks), list(filter(None, [unlike_ranks(ranks)]))
    for event in found[:SHOWN_IN_A_TERMINAL]:
        lines += [f"{event.title}: {event.code}" if event.code else event.title]
        lines += [f"  {label}: {text}" for label, text in event.lines()]
    if (more := len(found) - SHOWN_IN_A_TERMINAL) > 0:
        lines.append(f"The report that --out writes has {more} more, which cost less.")
    return lines
