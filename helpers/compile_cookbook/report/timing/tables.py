"""The wording and the tables that a timing's text and HTML share."""

import statistics

from ...core.formats.timings import UNSHAPED, TimingData, Variant, spread


def link_title(timing: TimingData, link: str) -> str:
    if link != UNSHAPED:
        return f"An emulated {link} link, on CPUs"
    return ("Unshaped loopback, on CPUs") if timing.device == "cpu" else "The GPUs' own link"


def setup(timing: TimingData) -> str:
    return (
        f"{timing.model}, batch {timing.batch_size}, {timing.precision}, {timing.backend}; "
        f"{timing.world_size} × {timing.device} over {timing.dist_backend}; {timing.hardware}; "
        f"torch {timing.versions['torch']}; {len(timing.variants[0].links[0].seconds)} rounds"
    )


def communication(timing: TimingData, link: str) -> str:
    if (share := timing.communication(link)) is None:
        return ""
    return f"The all-reduce alone takes {share:.2f} of a step with no communication."


def speeds(timing: TimingData, link: str) -> list[list[str]]:
    """Return the table of speeds. Its first row is the header."""
    rows = [["Variant", f"Speed over {timing.variants[0].name}", "Step", "Overlapped"]]
    for variant in timing.variants:
        on_link = variant.on(link)
        step, hidden = statistics.median(on_link.seconds), on_link.hidden_share
        speed = spread(timing.speed(variant.name, link))
        overlapped = "" if hidden is None else f"{hidden:.0%}"
        rows.append([variant.name, speed, f"{step * 1e3:.0f} ms", overlapped])
    return rows


def costs(timing: TimingData) -> list[list[str]]:
    """Return the table of compile times and peak memory. Its first row is the header."""

    def row(variant: Variant) -> list[str]:
        cold = "" if variant.cold_seconds is None else f"{variant.cold_seconds:.1f} s"
        warm, peak = f"{variant.warm_seconds:.1f} s", f"{variant.peak_bytes / 2**20:,.0f} MiB"
        return [variant.name, str(variant.graphs), cold, warm, peak]

    memory = "Peak resident" if timing.device == "cpu" else "Peak allocated"
    header = ["Variant", "Graphs", "First step, cold", "First step, warm", memory]
    return [header, *map(row, timing.variants)]


def remarks(timing: TimingData) -> list[str]:
    return [f"{name} is not timed: {why}" for name, why in timing.left_out.items()] + timing.notes
