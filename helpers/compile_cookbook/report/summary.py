"""The table of a page's checks, each with its result and its cost."""

from dataclasses import dataclass

from ..core.formats.results import ResultData
from ..core.system.text import printable
from . import html, standing


@dataclass(frozen=True, repr=False)
class Summary:
    """It reads the same in every run that gives the same results, so nbval can compare it."""

    results: list[ResultData]

    def __repr__(self) -> str:
        lines = (
            f"  {result.name}: {standing.badge_of(result).words}. {standing.cost(result)}"
            for result in self.results
        )
        return printable("\n".join(["The checks of this notebook:", *lines]))

    def _repr_html_(self) -> str:
        return html.render("summary.html", results=self.results)
