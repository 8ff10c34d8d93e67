"""Pictures of what a run recorded, as inline SVG that suits a light or a dark page."""

from dataclasses import dataclass

from ...core.errors import UsageError
from ...core.formats.results import ResultData
from ...core.system.text import printable
from .. import html
from . import buckets, mesh, nesting, schedule
from .drawing import Drawing

_PICTURES = {
    "nesting": (nesting.draw, nesting.legend),
    "buckets": (buckets.draw, buckets.legend),
    "mesh": (mesh.draw, mesh.legend),
    "schedule": (schedule.draw, schedule.legend),
}
KINDS = tuple(_PICTURES)


@dataclass(frozen=True, repr=False)
class Pictures:
    """One picture of the given kind for each result, side by side."""

    results: list[ResultData]
    kind: str

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise UsageError(f"kind must be one of {', '.join(KINDS)}, not {self.kind!r}.")

    def _figures(self) -> list[tuple[ResultData, Drawing]]:
        draw, _ = _PICTURES[self.kind]
        return [(result, draw(result)) for result in self.results]

    def __repr__(self) -> str:
        names = ", ".join(printable(result.name) for result in self.results)
        return f"The {self.kind} picture of {names}. A notebook shows it as a drawing."

    def _repr_html_(self) -> str:
        figures, (_, legend) = self._figures(), _PICTURES[self.kind]
        drawn = [result for result, drawing in figures if drawing.svg]
        return html.render("pictures.html", figures=figures, legend=legend(drawn) if drawn else "")


def nesting_svg(result: ResultData) -> str:
    """Return the picture of what wraps what, or an empty string if the run recorded no model."""
    return nesting.draw(result).svg
