"""Turning a sweep file into its cells. Every mistake in the file is found before any runs."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from yaml import Node

from ...core.errors import UsageError, unknown
from ...core.settings import NAMES, SWITCH, Settings
from .. import recipes
from ..recipes import Recipe
from . import document
from .document import items, mapping, mistake, text

MOST_CELLS = 10_000
_KEYS = ("recipes", "parameters", "exclude", "time_limit", "keep_going")
_TIME_LIMIT = 3600.0


@dataclass(frozen=True)
class Cell:
    recipe: Recipe
    parameters: dict[str, object]
    settings: Settings
    time_limit: float
    keep_going: bool = False

    @property
    def own_parameters(self) -> str:
        """The values of the parameters that only this notebook has, which `settings` lacks."""
        return repr(sorted((k, v) for k, v in self.parameters.items() if k not in NAMES))

    @property
    def label(self) -> str:
        return " ".join([self.recipe.name, *(f"{k}={v}" for k, v in self.parameters.items())])


@contextmanager
def _at(node: Node) -> Iterator[None]:
    """Add the line number of `node` to any usage error that is raised in the block."""
    try:
        yield
    except UsageError as error:
        raise mistake(node, error) from None


def _values(recipe: Recipe, name: str, node: Node) -> list[object]:
    """Parse a parameter's values, and drop duplicates such as `2` and `2.0`."""
    found: list[object] = []
    for item in items(node, name):
        given = text(item, f"Each value of {name}")
        with _at(item):
            value = recipe.parse(name, given)
            if name == "model":
                from ...workloads import resolve

                resolve(value)
        found += [] if value in found else [value]
    return found


class _Grid:
    """The grid that one YAML document of the file describes."""

    def __init__(self, node: Node) -> None:
        self._node, entries = node, mapping(node, "A sweep file")
        for name, (key, _) in entries.items():
            if name not in _KEYS:
                raise mistake(key, unknown("key", name, _KEYS))
        if "recipes" not in entries:
            raise mistake(node, "`recipes` is missing. It lists the recipes to run.")
        self._parts = {name: value for name, (_, value) in entries.items()}
        self._names = items(self._parts["recipes"], "recipes")
        self._axes = mapping(self._parts.get("parameters"), "parameters")

    def size(self) -> int:
        return len(self._names) * math.prod(len(items(v, n)) for n, (_, v) in self._axes.items())

    def _recipes(self) -> dict[str, Recipe]:
        """Return the recipes by the name or the path that the file gives."""
        chosen: dict[str, Recipe] = {}
        for node in self._names:
            name = text(node, "Each recipe")
            with _at(node):
                chosen[name] = recipes.find(name)
            for parameter, (key, _) in self._axes.items():
                with _at(key):
                    chosen[name].require_parameters([parameter])
        return chosen

    def _exclusions(
        self, recipe: Recipe, axes: dict[str, list[object]]
    ) -> list[dict[str, list[object]]]:
        rules = []
        for node in items(self._parts["exclude"], "exclude") if "exclude" in self._parts else []:
            rule: dict[str, list[object]] = {}
            for name, (key, value) in mapping(node, "Each entry of exclude").items():
                if name not in axes:
                    raise mistake(key, unknown("name in exclude", name, axes))
                if name == "recipe":
                    rule[name] = [text(item, name) for item in items(value, name)]
                else:
                    rule[name] = _values(recipe, name, value)
                for absent in (one for one in rule[name] if one not in axes[name]):
                    raise mistake(value, f"exclude names {name}={absent}, which the grid lacks.")
            rules.append(rule)
        return rules

    def _time_limit(self) -> float:
        if (node := self._parts.get("time_limit")) is None:
            return _TIME_LIMIT
        given = text(node, "time_limit")
        try:
            return Settings().updated({"timeout": given}).timeout
        except UsageError as error:
            raise mistake(node, str(error).replace("timeout", "time_limit", 1)) from None

    def _keep_going(self) -> bool:
        if (node := self._parts.get("keep_going")) is None:
            return False
        if (given := text(node, "keep_going").lower()) not in SWITCH:
            raise mistake(node, f"keep_going must be true or false, not {given!r}.")
        return SWITCH[given]

    def cells(self) -> Iterator[Cell]:
        chosen, limit, keep_going = self._recipes(), self._time_limit(), self._keep_going()
        for given, recipe in chosen.items():
            axes = {name: _values(recipe, name, node) for name, (_, node) in self._axes.items()}
            rules = self._exclusions(recipe, {"recipe": list(chosen), **axes})
            for values in itertools.product(*axes.values()):
                parameters = dict(zip(axes, values, strict=True))
                place = {"recipe": given, **parameters}
                if not any(all(place[n] in among for n, among in rule.items()) for rule in rules):
                    yield Cell(recipe, parameters, recipe.settings(parameters), limit, keep_going)


def _require_fit(cells: list[Cell]) -> None:
    """Raise a usage error if a cell's settings do not suit its model."""
    from ...workloads import for_settings

    for cell in cells:
        try:
            for_settings(cell.settings, "cpu" if cell.settings.device == "cpu" else "cuda")
        except UsageError as error:
            raise UsageError(f"{cell.label}: {error} `exclude` can leave a cell out.") from None


def read(path: Path) -> list[Cell]:
    try:
        grids = [_Grid(node) for node in document.read(path)]
        if not grids:
            raise UsageError("is empty. It needs `recipes`, a list of the recipes to run.")
        if (size := sum(grid.size() for grid in grids)) > MOST_CELLS:
            raise UsageError(f"has {size:,} cells, and a sweep takes at most {MOST_CELLS:,}.")
        every = (cell for grid in grids for cell in grid.cells())
        cells = {(cell.recipe.path, cell.settings, cell.own_parameters): cell for cell in every}
        if not cells:
            raise UsageError("has no cell left after `exclude`.")
        _require_fit(list(cells.values()))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return list(cells.values())
