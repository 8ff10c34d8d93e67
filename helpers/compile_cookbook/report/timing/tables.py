"""The wording and the tables that a timing's text and HTML share.

In all of them, text between backticks is code.
"""

import statistics

from ...core.formats.timings import UNSHAPED, TimingData, Variant, spread, within_noise

# With fewer rounds than this, the quartiles say too little about the noise to name a winner.
_ENOUGH_ROUNDS = 5

HOW_TO_READ = (
    "A speed is the baseline's step time divided by the order's own in the same round, and is "
    "given as the median and the quartiles of all rounds. Two orders tie within noise if the "
    "quartiles of the ratio between them lie on both sides of 1. “Overlapped” is the share of the "
    "time in collectives that ran beside the backward pass, in one profiled step."
)


def _rounds(timing: TimingData) -> int:
    return len(timing.variants[0].links[0].seconds)


def _quoted(variants: list[Variant]) -> str:
    """List the variants' labels. They are in quotation marks, because a label may have a comma."""
    *others, last = (f"“{variant.title}”" for variant in variants)
    return f"{', '.join(others)} and {last}" if others else last


def _where(timing: TimingData) -> str:
    kind = "CPU" if timing.device == "cpu" else "GPU"
    ranks = f"{timing.world_size} {kind} {'rank' if timing.world_size == 1 else 'ranks'}"
    link = timing.links[0]
    return f"On {ranks}" if link == UNSHAPED else f"On {ranks} with an emulated {link} link"


def _ranking(timing: TimingData) -> str:
    """Say which order is fastest, and which orders tie with it."""
    link = timing.links[0]
    orders = [variant for variant in timing.variants if variant.name != timing.bound]
    if len(orders) == 1:
        return f"the only order that was timed is {_quoted(orders)}"
    fastest = max(orders, key=lambda order: statistics.median(timing.speed(order.name, link)))
    others = [order for order in orders if order is not fastest]
    tied = [order for order in others if within_noise(timing.speed(order.name, link, fastest.name))]
    slower = [order for order in others if order not in tied]
    if not tied:
        return f"the fastest order is {_quoted([fastest])}"
    if not slower:
        return f"{'both' if len(orders) == 2 else f'all {len(orders)}'} orders tie within noise"
    if len(slower) < len(tied):
        return (
            f"every order except {_quoted(slower)} ties within noise with the fastest, "
            f"{_quoted([fastest])}"
        )
    return (
        f"the fastest order is {_quoted([fastest])}, but it ties within noise with {_quoted(tied)}"
    )


def _standing(timing: TimingData) -> str:
    """Say how the first recommended order compares with the baseline, if there is such an order."""
    baseline, *others = (variant for variant in timing.variants if variant.name != timing.bound)
    recommended = next((order for order in others if order.recommended), None)
    if recommended is None:
        is_compared = baseline.recommended and others
        return (
            f"The recommended order is the baseline, {_quoted([baseline])}." if is_compared else ""
        )
    ratios = timing.speed(recommended.name, timing.links[0])
    speed = (
        f"{statistics.median(ratios):.2f} times the speed of the baseline, {_quoted([baseline])}"
    )
    noise = ", and that difference is within noise" if within_noise(ratios) else ""
    if baseline.recommended:  # Neither of the two is then "the" recommended order.
        return f"{_quoted([recommended])} runs at {speed}{noise}."
    return f"The recommended order, {_quoted([recommended])}, runs at {speed}{noise}."


def conclusion(timing: TimingData) -> str:
    """Return the finding on the timing's first link, as one or two sentences of Markdown."""
    if _rounds(timing) < _ENOUGH_ROUNDS:
        return (
            f"{_where(timing)}, this timing names no fastest order, because it takes at least "
            f"{_ENOUGH_ROUNDS} rounds to tell a difference from noise and it had {_rounds(timing)}."
        )
    return f"{_where(timing)}, {_ranking(timing)}. {_standing(timing)}".strip()


def row_title(timing: TimingData, variant: Variant) -> str:
    """Return a variant's label, followed by the part that it plays in the timing."""
    if variant.name == timing.bound:
        return f"{variant.title} (a limit, not an order)"
    parts = []
    if variant is timing.variants[0]:
        parts.append("baseline")
    if variant.recommended:
        parts.append("recommended")
    return f"{variant.title} ({', '.join(parts)})" if parts else variant.title


def link_title(timing: TimingData, link: str) -> str:
    if link != UNSHAPED:
        return f"An emulated {link} link, on CPUs"
    if timing.device == "cpu":
        return "The unshaped loopback link, at its full speed, on CPUs"
    return "The GPUs' own link"


def setup(timing: TimingData) -> str:
    return (
        f"{timing.model}, batch {timing.batch_size}, {timing.precision}, {timing.backend}; "
        f"{timing.world_size} × {timing.device} over {timing.dist_backend}; {timing.hardware}; "
        f"torch {timing.versions['torch']}; {_rounds(timing)} rounds"
    )


def communication(timing: TimingData, link: str) -> str:
    if (share := timing.communication(link)) is None:
        return ""
    return f"The all-reduce alone takes {share:.2f} times as long as a step with no communication."


def speeds(timing: TimingData, link: str) -> list[list[str]]:
    """Return the table of speeds. Its first row is the header."""
    rows = [["Order", "Speed over the baseline", "Step", "Overlapped"]]
    for variant in timing.variants:
        on_link = variant.on(link)
        step, hidden = statistics.median(on_link.seconds), on_link.hidden_share
        is_baseline = variant is timing.variants[0]
        speed = "1" if is_baseline else spread(timing.speed(variant.name, link))
        overlapped = "" if hidden is None else f"{hidden:.0%}"
        rows.append([row_title(timing, variant), speed, f"{step * 1e3:.0f} ms", overlapped])
    return rows


def costs(timing: TimingData) -> list[list[str]]:
    """Return the table of compile times and peak memory. Its first row is the header."""

    def row(variant: Variant) -> list[str]:
        cold = "" if variant.cold_seconds is None else f"{variant.cold_seconds:.1f} s"
        warm, peak = f"{variant.warm_seconds:.1f} s", f"{variant.peak_bytes / 2**20:,.0f} MiB"
        return [row_title(timing, variant), str(variant.graphs), cold, warm, peak]

    memory = "Peak resident" if timing.device == "cpu" else "Peak allocated"
    header = ["Order", "Graphs", "First step, cold", "First step, warm", memory]
    return [header, *map(row, timing.variants)]


def remarks(timing: TimingData) -> list[str]:
    return [f"{name} is not timed: {why}" for name, why in timing.left_out.items()] + timing.notes
