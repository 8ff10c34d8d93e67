"""The warnings about a script's data and updates, which its eager run alone can show."""

import math
from collections.abc import Iterator
from itertools import combinations, takewhile

from ..core.formats.results import Remark, WarningKind
from ..core.recording import Recording
from ..core.training import LoaderPass, Training
from .warnings import are_data_parallel

_LEAST_INDICES = 8
_MOST_STILL = 0.5
_LEAST_STEPS_AT_ZERO = 2


def _peers(eager_run: Recording) -> Iterator[tuple[int, int]]:
    pairs = combinations(range(len(eager_run.training)), 2)
    return (pair for pair in pairs if are_data_parallel(eager_run, *pair))


def ranks_that_draw_alike(eager_run: Recording) -> list[tuple[int, int]]:
    """List the data-parallel ranks whose generators advance in each step, and stay equal."""
    found = []
    for one, other in _peers(eager_run) if len(eager_run.steps) > 1 else ():
        own, theirs = ([ranks[r].random_state for ranks in eager_run.steps] for r in (one, other))
        # On a GPU, only that device's generator advances.
        for index in range(min(len(own[0]), len(theirs[0]))):
            mine, others = ([state[index] for state in states[:3]] for states in (own, theirs))
            if mine == others and len(set(mine)) == len(mine):
                found.append((one, other))
    return found


def _divide_one_batch(eager_run: Recording, watched: Recording, pair: tuple[int, int]) -> bool:
    """Return whether two ranks start from one batch, and then each take some of its rows.

    What such ranks draw for the whole batch is meant to be equal.
    """
    own, theirs = ([ranks[rank].operations for ranks in watched.named_steps] for rank in pair)
    if not all(any(step.takes_rows for step in steps) for steps in (own, theirs)):
        return False
    samples = [watched.sample_digests[rank] for rank in pair]
    if any(map(any, samples[0])):
        return samples[0] == samples[1]
    # Without a loader, the batch is what the models are called with.
    rows = [[step.input_rows for step in steps] for steps in (own, theirs)]
    first_inputs = {eager_run.inspections[rank].first_input for rank in pair}
    return rows[0] == rows[1] and len(first_inputs) == 1


def same_noise(eager_run: Recording, watched: Recording) -> Iterator[Remark]:
    """Warn if two data-parallel ranks drew the same noise for their samples in every step."""
    steps = [ranks for ranks in watched.named_steps if any(s.operations.noise for s in ranks)]
    alike = ranks_that_draw_alike(eager_run)
    for one, other in _peers(eager_run) if len(steps) > 1 else ():
        if _divide_one_batch(eager_run, watched, (one, other)):
            continue
        for where, noise in steps[-1][one].operations.noise.items():
            own, theirs = ([s[r].operations.noise.get(where) for s in steps] for r in (one, other))
            is_real = noise.has_own_generator or (one, other) in alike
            if is_real and own == theirs and sum(map(bool, own)) > 1:
                yield Remark(WarningKind.SAME_NOISE, ranks=[one, other], where=where)
                return


def _training_passes(rank: Training) -> list[LoaderPass]:
    return [one for one in rank.passes if one.trains]


def epoch_pairs(rank: Training) -> list[tuple[LoaderPass, LoaderPass]]:
    """Pair each training pass with the next one over the same dataset."""
    passes = _training_passes(rank)
    later = (
        (one, [b for b in passes[n + 1 :] if b.dataset == one.dataset])
        for n, one in enumerate(passes)
    )
    return [(one, others[0]) for one, others in later if others]


def _same_each_epoch(rank: Training) -> Iterator[Remark]:
    for first, second in epoch_pairs(rank)[:1]:
        order = list(zip(first.shuffled_indices, second.shuffled_indices, strict=False))
        indices = [index for index, _ in order]
        is_shuffled = len(order) >= _LEAST_INDICES and indices != sorted(indices)
        if is_shuffled and all(one == other for one, other in order):
            yield Remark(WarningKind.SAME_EACH_EPOCH, where=second.where, generator=None)
        elif same := [draw for draw in first.draws if draw in second.draws]:
            yield Remark(
                WarningKind.SAME_EACH_EPOCH, where=second.where, generator=same[0].generator
            )


def _same_in_workers(rank: Training) -> Iterator[Remark]:
    for this in _training_passes(rank):
        batches = this.first_batches
        turns = [batches[n : n + this.workers] for n in range(0, len(batches), this.workers or 1)]
        turns = [turn for turn in turns if len(turn) > 1]
        if turns and all(len(set(turn)) == 1 for turn in turns):
            facts: dict[str, object] = {"workers": this.workers, "generator": None}
            yield Remark(WarningKind.SAME_IN_WORKERS, where=this.where, **facts)
        for one, other in combinations(this.draws, 2):
            # Workers of a stream may shuffle alike on purpose, and each then take its own part.
            if one.states == other.states and one.worker != other.worker and not batches:
                facts = {"workers": this.workers, "generator": one.generator}
                yield Remark(WarningKind.SAME_IN_WORKERS, where=this.where, **facts)


def _unequal(own: dict[str, float], theirs: dict[str, float]) -> str | None:
    shared = (key for key in own if key in theirs and not math.isnan(own[key]))
    return next((key for key in shared if not math.isclose(own[key], theirs[key])), None)


def _rates_differ(eager_run: Recording) -> Iterator[Remark]:
    for pair in _peers(eager_run):
        one, other = (eager_run.training[rank] for rank in pair)
        if len(one.rates) != len(other.rates):  # One rank has an optimizer of its own.
            continue
        for field in ("rates", "schedulers"):
            steps = zip(getattr(one, field), getattr(other, field), strict=True)
            for step, (own, theirs) in enumerate(steps, start=1):
                if key := _unequal(own, theirs):
                    what = "the learning rate" if field == "rates" else key
                    values = own[key], theirs[key]
                    yield Remark(
                        WarningKind.RATES_DIFFER, what=what, step=step, ranks=pair, values=values
                    )


def _rate_is_zero(rank: Training) -> Iterator[Remark]:
    highest = [(n, max(rates.values())) for n, rates in enumerate(rank.rates, start=1) if rates]
    peak = max((rate for _, rate in highest), default=0.0)
    idle = list(takewhile(lambda step: step[1] <= 1e-9 * peak, reversed(highest)))
    if peak > 0 and len(idle) >= _LEAST_STEPS_AT_ZERO:
        yield Remark(WarningKind.RATE_IS_ZERO, first=idle[-1][0], last=idle[0][0], peak=peak)


def _about_weights(rank: Training) -> Iterator[Remark]:
    for untied in rank.untied:
        yield Remark(WarningKind.UNTIED_WEIGHTS, names=untied.names, where=untied.where)
    if rank.never_cleared:
        yield Remark(WarningKind.NEVER_CLEARED, names=rank.never_cleared, where=rank.step_line)


def _swallowed(eager_run: Recording) -> Iterator[Remark]:
    found = [rank.swallowed for rank in eager_run.training]
    still, trained = sum(one.still for one in found), sum(one.trained for one in found)
    if still > _MOST_STILL * trained and len(eager_run.steps) > 1:
        dtype, steps = max(one.dtype for one in found), len(eager_run.steps)
        yield Remark(
            WarningKind.UPDATES_ROUNDED_AWAY, share=still / trained, dtype=dtype, steps=steps
        )


def warnings_about(eager_run: Recording) -> list[Remark]:
    """Return the first warning of each kind."""
    found = [*_rates_differ(eager_run), *_swallowed(eager_run)]
    for rank in eager_run.training:
        for look in (_same_each_epoch, _same_in_workers, _about_weights, _rate_is_zero):
            found += look(rank)
    return list({one.kind: one for one in reversed(found)}.values())[::-1]
