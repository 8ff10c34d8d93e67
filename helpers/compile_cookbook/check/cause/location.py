"""Finding the module in which the compiled run first differs from the eager run."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...core.formats.results import TOTAL_NORM, Cause, Comparison
from ...core.observations import OUTSIDE_THE_MODEL, Inspection, Probe

_FLOOR, _LOW_PRECISION_FLOOR = 2e-4, 1.2e-2
_OWNER = re.compile(
    r"(?:^|\.)[^.]*?((?: in model \d+)?)(?:, evaluation \d+| before any clipping)?$"
)


def owner(name: str) -> str:
    """Return the name of the module that holds a parameter, a buffer or another module."""
    return _OWNER.sub(r"\1", name, count=1)


def _ancestors(module: str) -> Iterator[str]:
    while module != (module := owner(module)):
        yield module


def is_inside(name: str, module: str) -> bool:
    return module in _ancestors(name)


def _numbered(probes: Sequence[Probe]) -> dict[object, Probe]:
    """Key each probe by its call number too, since a step may call a module several times."""
    calls, found = Counter[object](), {}
    for probe in probes:
        calls[key := replace(probe, projection=b"")] += 1
        found[key, calls[key]] = probe
    return found  # type: ignore[return-value]


def _error(have: Probe, want: Probe) -> float:
    """Return the relative error of the compiled run's probe against the eager run's."""
    actual, expected = (np.frombuffer(probe.projection) for probe in (have, want))
    # A relative error means nothing for zeros, or for a tensor such as a mask that holds -inf.
    if not np.isfinite(expected).all() or not expected.any():
        return 0.0
    with np.errstate(all="ignore"):
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    return float(np.nan_to_num(error, nan=1.0, posinf=1.0))


def _first_difference(errors: list[tuple[Probe, float]], low_precision: bool) -> Probe | None:
    """Return the first probe whose error is too large, looking at the forward pass first.

    The limit grows with the largest error, because rounding errors accumulate through a bf16 model,
    and a ReLU input near zero can change the gradients of any model.
    """
    for backward in (False, True):
        own = [(probe, error) for probe, error in errors if probe.backward == backward]
        peak = max((error for _, error in own), default=0.0)
        limit = max(_FLOOR, peak / 10 if backward else 0)
        if low_precision:
            later = max(error for _, error in errors)
            limit = max(_LOW_PRECISION_FLOOR, later / (2 if backward else 4))
            limit = limit if backward else max(limit, 2 * _LOW_PRECISION_FLOOR)
        if found := next((probe for probe, error in own if error > limit), None):
            return found
    return None


def by_probes(have: Sequence[Probe], want: Sequence[Probe], low_precision: bool) -> Cause | None:
    """Locate the fault by comparing what went into and came out of each module.

    `have` is from the compiled run. `want` is from the eager run, in the order of execution.
    """
    compiled, eager = _numbered(have), _numbered(want)
    errors = [(one, _error(compiled[key], one)) for key, one in eager.items() if key in compiled]
    if not errors or not (probe := _first_difference(errors, low_precision)):
        return None
    module: str | None = probe.module
    # The tensor was already wrong when it reached this module, so the caller is at fault.
    if (probe.side == "input") != probe.backward:
        called = {one.module for one in want}
        module = next((name for name in _ancestors(probe.module) if name in called), None)
    return Cause(module=module, departs="gradient" if probe.backward else "output")


def by_parameters(wrong: Sequence[Comparison], order: Sequence[Probe]) -> Cause | None:
    """Locate the fault from the parameters and buffers that differ.

    A wrong gradient spreads to the layers before it, so the last layer that has one is nearest the
    fault. For a buffer or an update, the first layer is used.
    """
    position = {probe.module: index for index, probe in enumerate(order) if not probe.backward}
    named = (row for row in wrong if row.name != TOTAL_NORM)
    owners = [owner(row.name) for row in named if row.kind in ("gradient", "buffer", "update")]
    if not owners:
        return None
    use_first_layer = wrong[0].kind != "gradient"
    ordered = sorted(owners, key=lambda name: position.get(name, 0))
    return Cause(module=ordered[0 if use_first_layer else -1], departs="parameter")


def place(module: str, inspection: Inspection) -> str | None:
    """Return the file and line of the module's `forward`.

    For one of torch's own layers, return those of the nearest module around it.
    """
    if module.endswith(OUTSIDE_THE_MODEL):
        return None
    return next(
        (inspection.places[n] for n in (module, *_ancestors(module)) if n in inspection.places),
        None,
    )
