"""Finding the notebooks, in a wheel or in a checkout."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import unknown
from ..core.settings import Settings
from ..recipe.parameters import assignments


@dataclass(frozen=True)
class Recipe:
    name: str
    path: Path
    title: str
    defaults: dict[str, object]

    @classmethod
    def read(cls, path: Path) -> "Recipe":
        cells = json.loads(path.read_bytes())["cells"]
        title = "".join(cells[0]["source"]).partition("\n")[0].lstrip("# ")
        (cell,) = (cell for cell in cells if "parameters" in cell["metadata"].get("tags", []))
        values = assignments("".join(cell["source"]))
        return cls(path.stem, path, title, {n: ast.literal_eval(v) for n, v in values.items()})

    def settings(self, parameters: Mapping[str, object]) -> Settings:
        for name in parameters:
            if name not in self.defaults:
                raise unknown("parameter", name, self.defaults)
        return Settings().updated({**self.defaults, **parameters})


def all_recipes() -> dict[str, Recipe]:
    package = Path(__file__).parents[1]
    root = package / "notebooks"
    if not root.is_dir():
        root = package.parents[1] / "notebooks"
    return {path.stem: Recipe.read(path) for path in sorted(root.glob("*/*.ipynb"))}


def find(name: str) -> Recipe:
    recipes = all_recipes()
    if name not in recipes:
        raise unknown("recipe", name, recipes)
    return recipes[name]
