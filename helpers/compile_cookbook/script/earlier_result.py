"""`check --baseline`: finding what a result has that an earlier result of the same job did not."""

import difflib
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from ..core.errors import UsageError
from ..core.formats.results import ChecklistLine, GraphBreak, Question, Recompile
from ..report.events import guard_pattern
from ..report.result import Result
from ..report.sentences import events as wording
from ..report.sentences.verdict import count

T = TypeVar("T")
# The report rounds the compiled share to a whole percentage, so a smaller drop could not be shown.
_LEAST_DROP = 0.005


def _pair_up(
    now: Iterable[T], before: Iterable[T], *tests: Callable[[T, T], bool]
) -> tuple[list[tuple[T, T]], list[T]]:
    """Return each item with its earlier counterpart, and then the items that have none.

    The tests go from the strictest to the loosest. An earlier item is used once, which makes a
    second copy of an old line count as new.
    """
    new, old, pairs = list(now), list(before), []
    for is_alike in tests:
        for item in new.copy():
            if twins := [index for index, one in enumerate(old) if is_alike(item, one)]:
                pairs.append((item, old.pop(twins[0])))
                new.remove(item)
    return pairs, new


def _same(key: Callable[[Any], object]) -> Callable[[Any, Any], bool]:
    return lambda one, other: key(one) == key(other)


def _is_edited(new: GraphBreak, old: GraphBreak) -> bool:
    """An older file has no text of the line, so only its reason and its file can be compared."""
    files = {os.path.basename(one.where.rpartition(":")[0]) for one in (new, old)}
    is_similar = not old.code or difflib.SequenceMatcher(None, new.code, old.code).ratio() > 0.6
    is_same_kind = new.kind == old.kind if old.kind else new.reason == old.reason
    return is_same_kind and len(files) == 1 and is_similar


def _breaks(result: Result) -> list[GraphBreak]:
    """Return each break once, even if several ranks or several callers have it."""
    found: dict[object, GraphBreak] = {}
    for one in (one for facts in result.ranks for one in facts.breaks):
        key = one.where, one.reason
        found[key] = one if one.left_eager else found.get(key, one)
    return list(found.values())


def _at(one: GraphBreak | Recompile) -> str:
    return f"{one.where} (`{one.code}`)" if one.code else one.where


def _new_breaks(now: Result, before: Result) -> Iterator[str]:
    unmoved = _same(lambda one: (one.kind or one.reason, one.code, one.where))
    moved = _same(lambda one: (one.kind or one.reason, one.code))
    pairs, added = _pair_up(_breaks(now), _breaks(before), unmoved, moved, _is_edited)
    for one in added:
        known = wording.about_break(one)
        yield f"There is a new graph break at {_at(one)}. {known.why if known else one.reason}"
    # A deeper model reaches the same break more often too, but it needs no further graph for that.
    has_more_graphs = max(now.compiled_graphs, default=0) > max(before.compiled_graphs, default=0)
    for new, old in pairs:
        if new.left_eager and not old.left_eager:
            function = wording.function_name(new.left_eager)
            yield f"The graph break at {_at(new)} now leaves all of {function} eager."
        elif has_more_graphs and old.per_step is not None and (new.per_step or 0) > old.per_step:
            yield (
                f"The graph break at {_at(new)} is now reached {count(new.per_step or 0, 'time')} "
                f"in a step, where the baseline has {old.per_step}."
            )


def _recompiles(result: Result) -> list[Recompile]:
    """For each function and guard, return the recompiles of the rank that had the most."""
    found: list[Recompile] = []
    for facts in result.ranks:
        found += _pair_up(facts.recompiles, found, _same(_function_and_guard))[1]
    return found


def _function_and_guard(one: Recompile) -> object:
    return wording.function_name(one.function), guard_pattern(one)


def _function_and_cause(one: Recompile) -> object:
    """A guard names the function's variables, so renaming one of them changes the guard."""
    return wording.function_name(one.function), wording.about_recompile(one) or guard_pattern(one)


def _watched(result: Result) -> int:
    return min(len(facts.losses) for facts in result.ranks)


def _added_recompiles(now: Result, before: Result) -> list[Recompile]:
    """Return the first of the new recompiles for each function and guard."""
    keys = _function_and_guard, guard_pattern, _function_and_cause
    _, added = _pair_up(_recompiles(now), _recompiles(before), *map(_same, keys))
    return list({_function_and_guard(one): one for one in reversed(added)}.values())


def _new_recompiles(now: Result, before: Result) -> Iterator[str]:
    """The baseline may have had a later recompile too, in a step that it did not watch."""
    for one in _added_recompiles(now, before):
        if one.step <= _watched(before):
            yield (
                f"There is a new recompile at step {one.step}, from {_at(one)}. The guard that "
                f"failed is {wording.guard_of(one)}."
            )


def _lower_share(now: Result, before: Result) -> Iterator[str]:
    shares = ([facts.compiled_share for facts in result.ranks] for result in (now, before))
    new, old = shares
    pairs = zip(new, old, strict=True) if len(new) == len(old) else [(min(new), min(old))]
    share, earlier = min(pairs, key=lambda pair: pair[0] - pair[1])
    if earlier - share >= _LEAST_DROP:
        yield f"The compiled share of the parameters fell from {earlier:.1%} to {share:.1%}."


@dataclass(frozen=True)
class EarlierResult:
    name: str
    result: Result
    ignored: Collection[str] = ()  # A new warning of one of these kinds does not count.

    @classmethod
    def read(
        cls,
        file: str | os.PathLike[str],
        ignored: Collection[str] = (),
        outputs: Sequence[str | None] = (),
    ) -> Self:
        """Read the file, or raise UsageError. `outputs` are the files that the check will write."""
        path, name = Path(file).expanduser(), os.fspath(file)
        if not path.is_file():
            raise UsageError(f"The baseline {name} is not a file. Create it with --json {name}")
        if any(one and Path(one).expanduser().resolve() == path.resolve() for one in outputs):
            raise UsageError(
                f"The baseline {name} would be overwritten, even by a worse result. To renew it, "
                f"leave out --baseline."
            )
        result = Result.load(path)
        if result.arguments is None or result.recipe == "compare":
            raise UsageError(f"The baseline {name} is not the result of checking a script.")
        if result.verdict != "pass":
            raise UsageError(f"A baseline must be a pass, but {name} is {result.verdict}.")
        return cls(name, result, ignored)

    def _new_warnings(self, now: Result) -> Iterator[str]:
        counts = Counter(warning.kind for warning in self.result.warnings)
        same = {warning.message for warning in self.result.warnings}
        for warning in sorted(now.warnings, key=lambda warning: warning.message not in same):
            counts[warning.kind] -= 1
            if counts[warning.kind] < 0 and warning.kind not in self.ignored:
                yield f"There is a new warning, of the kind {warning.kind}. {warning.message}"

    def _differences(self, now: Result) -> str:
        """Name the ways in which the two checks were not run alike."""
        before, parts = self.result, []
        for what, old, new in (
            ("torch {}", before.versions.get("torch"), now.versions.get("torch")),
            ("world size {}", before.world_size, now.world_size),
            ("the device {}", before.device, now.device),
            ("the script {}", before.name, now.name),
        ):
            parts += [what.format(old)] if old != new else []
        text = f" The baseline was made with {' and '.join(parts)}." if parts else ""
        if (steps := min(_watched(now), _watched(before))) < max(_watched(now), _watched(before)):
            text += f" Recompiles were compared over the {count(steps, 'step')} that both watched."
        return text

    def compared_with(self, now: Result) -> Result:
        """Return `now` with its regressions, and with a line in its checklist for each."""
        question, before = Question.KEEPS_BASELINE, self.result
        if not (now.ranks and all(facts.losses for facts in now.ranks)):
            line = ChecklistLine(question, "skipped", "The job did not get far enough.")
            return replace(now, checklist=[*now.checklist, line])
        found = [*_new_breaks(now, before), *_new_recompiles(now, before)]
        found += [*self._new_warnings(now), *_lower_share(now, before)]
        kept = (
            f"Compared with {self.name}, there is no new graph break, recompile or warning, and "
            f"the compiled share is no lower."
        )
        texts = [*found] or [kept]
        texts[-1] += self._differences(now)
        lines = [ChecklistLine(question, "failed" if found else "ok", text) for text in texts]
        return replace(now, regressions=found, checklist=[*now.checklist, *lines])
