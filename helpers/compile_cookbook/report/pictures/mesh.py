"""The ranks on the run's device mesh, with the share and the batch that each of them has."""

import itertools
from collections.abc import Sequence

from ...core.formats.outline import Mesh
from ...core.formats.results import ResultData
from ...core.topology import Topology
from ..sentences.verdict import count
from .drawing import (
    BLUE,
    GREEN,
    GREY,
    LEFT,
    LINE,
    PURPLE,
    RIGHT,
    SMALL,
    Drawing,
    drawing,
    numbered,
    percent,
    rectangle,
    shorten,
    small,
    text,
    tinted,
    width_of,
    wrap,
)

_MOST_COLUMNS, _MOST_RANKS, _WIDEST_MARGIN, _GAP = 4, 32, 55, 5
_COLOURS = (BLUE, GREEN, PURPLE, "#bf4b8a", "#1b9aaa", "#b08800", "#6e7fd1", GREY)


def legend(results: Sequence[ResultData]) -> str:
    words = "Each box is a rank, with the share of the model's weights that it holds."
    if any(map(_batches, results)):
        words += " Ranks with the same batch number and colour work on the same batch."
    return words


def _batches(result: ResultData) -> dict[int, int]:
    """Map each rank to its batch. A script does not say how it divides its data."""
    topology = Topology(result.world_size, result.tp_size, result.pp_size, result.cp_size)
    is_script = result.command is not None or result.arguments is not None
    if is_script or len(result.ranks) != result.world_size or not topology.dp_size:
        return {}
    return {rank: topology.data_rank(rank) for rank in range(result.world_size)}


def draw(result: ResultData) -> Drawing:
    if not any(facts.outline or facts.device_mesh for facts in result.ranks):
        return Drawing(notes=["This run recorded no ranks to draw."])
    recorded = next((facts.device_mesh for facts in result.ranks if facts.device_mesh), None)
    everyone = list(range(len(result.ranks)))
    mesh = recorded or Mesh([], [len(everyone)], everyone)
    names = mesh.names or [f"dim {index}" for index in range(len(mesh.shape))]
    sizes = list(zip(names, mesh.shape, strict=True))
    title = f"{count(len(everyone), 'rank')}, with no DeviceMesh"
    if recorded:
        shape = " × ".join(f"{name} {size}" for name, size in sizes)
        is_named = mesh.names or len(sizes) > 1
        title = f"DeviceMesh: {shape if is_named else count(len(mesh.ranks), 'rank')}"
    # The last dimension runs across, the one before it runs down, and any others make panels.
    axes = [[f"{name} = {i}" for i in range(size)] for name, size in sizes if size > 1]
    if not mesh.names and len(sizes) == 1:
        axes = [[""] * len(mesh.ranks)]
    *panels, down, across = [[""]] * (2 - len(axes)) + axes
    if width_of(down[-1], SMALL) > _WIDEST_MARGIN:  # A long label goes above its row.
        panels, down = [*panels, down], [""]
    parts, y = [], 0.0
    for line in wrap(title, RIGHT - LEFT):
        y += LINE
        parts.append(text(LEFT, y - 2, line))
    margin = width_of(down[-1], SMALL) + 6 if down[0] else 0
    columns = min(len(across), _MOST_COLUMNS)
    pitch = (RIGHT - LEFT - margin + _GAP) / columns
    batches, y = _batches(result), y + _GAP
    height = 54 if batches else 39
    places = itertools.product(itertools.product(*panels), enumerate(down), enumerate(across))
    for rank, place in zip(mesh.ranks[:_MOST_RANKS], places, strict=False):
        panel, (row, row_label), (column, column_label) = place
        has_heading = column_label and (row == 0 or len(across) > columns)
        if panel and row == column == 0:
            parts.append(text(LEFT, y + 16, shorten(", ".join(panel), RIGHT - LEFT)))
            y += LINE + 6
        if column % columns == 0:
            top = y + (LINE + 2 if has_heading else 0)
            y = top + height + _GAP
            if row_label:
                parts.append(small(LEFT, top + height / 2 + 4, row_label))
        left, width = LEFT + margin + pitch * (column % columns), pitch - _GAP
        if has_heading:
            heading = shorten(column_label, pitch + 2, SMALL)
            parts.append(small(left + width / 2, top - 5, heading, "middle"))
        colour = _COLOURS[batches[rank] % len(_COLOURS)] if rank in batches else GREY
        parts.append(rectangle(left, top, width, height, tinted(colour)))
        parts.append(text(left + width / 2, top + 17, f"rank {rank}", "middle"))
        for number, line in enumerate(_details(result, rank, batches, width), start=1):
            parts.append(small(left + width / 2, top + 17 + LINE * number, line, "middle"))
    notes = []
    if len(mesh.ranks) > _MOST_RANKS:
        notes.append(f"Only the first {_MOST_RANKS} of {len(mesh.ranks)} ranks are drawn.")
    return drawing(parts, y - _GAP, _describe(result, title, batches), notes)


def _details(result: ResultData, rank: int, batches: dict[int, int], room: float) -> list[str]:
    details = []
    if rank < len(result.ranks) and result.ranks[rank].losses:
        share = percent(result.ranks[rank].held_share)
        details.append(f"holds {share}" if width_of(f"holds {share}", SMALL) <= room else share)
    return details + ([f"batch {batches[rank]}"] if rank in batches else [])


def _describe(result: ResultData, title: str, batches: dict[int, int]) -> str:
    shares = [facts.held_share for facts in result.ranks if facts.losses] or [0.0]
    extremes = dict.fromkeys([percent(min(shares)), percent(max(shares))])
    sentences = [f"{title}.", f"Each rank holds {' to '.join(extremes)} of the weights."]
    for batch in sorted(set(batches.values()))[:_MOST_RANKS]:
        ranks = [rank for rank in batches if batches[rank] == batch]
        sentences.append(f"Batch {batch} goes to {numbered('rank', ranks)}.")
    return " ".join(sentences)
