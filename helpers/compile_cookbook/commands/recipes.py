"""Finding a notebook: one of ours, in a wheel or in a checkout, or the user's own by its path."""

import ast
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import UsageError, unknown
from ..core.settings import NAMES, SWITCH, Settings
from ..core.system.text import printable
from ..recipe.parameters import ALWAYS_ALLOWED, assignments
from . import cells

_COMPUTED = ...  # This stands for a default that is known only once the notebook runs.
_WORDS = {"true": True, "false": False, "none": None}


@dataclass(frozen=True)
class Recipe:
    name: str
    path: Path
    title: str
    defaults: dict[str, object]

    @classmethod
    def read(cls, path: Path) -> "Recipe":
        found = cells.read(path)
        prose = (cells.source(cell) for cell in found if cell["cell_type"] == "markdown")
        title = next(prose, path.name).partition("\n")[0].lstrip("# ")
        tagged = (cell for cell in found if "parameters" in cell["metadata"].get("tags", []))
        values = assignments(next(map(cells.source, tagged), ""))
        return cls(path.stem, path, printable(title), {n: _literal(v) for n, v in values.items()})

    def settings(self, parameters: Mapping[str, object]) -> Settings:
        """Raise UsageError if the notebook cannot run with these parameters."""
        self.require_parameters(parameters)
        for name in parameters.keys() - NAMES:
            self.parse(name, parameters[name])
        values = {**self.defaults, **parameters}.items()
        settings = Settings().updated({n: v for n, v in values if n in NAMES and v != _COMPUTED})
        if settings.only is not None:
            names = [name for name, _ in cells.checks(cells.read(self.path))]
            if not {settings.only, None} & set(names):  # None is a name that the code computes.
                raise unknown(f"check of {self.name}:", settings.only, map(str, names))
        return settings

    def require_parameters(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.defaults and name not in ALWAYS_ALLOWED:
                raise unknown(f"parameter of {self.name}:", name, {**self.defaults, "only": None})

    def parse(self, name: str, given: object) -> object:
        """Turn the text of a parameter into the value that the notebook gets."""
        if name in NAMES:
            value = getattr(Settings().updated({name: given}), name)
            return str(value) if isinstance(value, Path) else value
        default, word = self.defaults.get(name), str(given).lower()
        if isinstance(default, bool):
            if word not in SWITCH:
                raise UsageError(f"{name} must be true or false, not {given!r}.")
            return SWITCH[word]
        if not isinstance(default, str):
            if word in _WORDS:
                return _WORDS[word]
            with suppress(ValueError, SyntaxError):
                return ast.literal_eval(str(given))
        return given


def _literal(node: ast.expr) -> object:
    try:
        return ast.literal_eval(node)
    except ValueError:
        return _COMPUTED


def _root() -> Path:
    """Return the folder that holds notebooks/ and examples/."""
    package = Path(__file__).parents[1]
    return package if (package / "notebooks").is_dir() else package.parents[1]


def all_recipes() -> dict[str, Recipe]:
    return {path.stem: Recipe.read(path) for path in sorted(_root().glob("notebooks/*/*.ipynb"))}


def copy_to(directory: Path) -> None:
    """Copy the notebooks and the examples, without replacing any file of the user's."""
    names = ("notebooks", "examples")
    for target in (directory / name for name in names):
        if os.path.lexists(target):
            raise UsageError(f"{target} exists already, and is left as it is. Name a new folder.")
    for name in names:
        shutil.copytree(_root() / name, directory / name, ignore=lambda *_: ["__pycache__"])


def _users_notebook(path: Path) -> Recipe:
    try:
        recipe, book = Recipe.read(path.absolute()), cells.book_name(cells.read(path))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except SyntaxError as error:
        raise UsageError(f"A cell of {path} is not valid Python: {error.msg}.") from None
    except (ValueError, LookupError, TypeError):
        raise UsageError(f"{path} is not a Jupyter notebook.") from None
    if book is None:
        raise UsageError(
            f"{path} would not get its parameters or report its results. It needs the line: "
            f'book = Cookbook.from_notebook("{path.stem}", globals())'
        )
    return recipe


def find(name: str) -> Recipe:
    if name.endswith(".ipynb"):
        return _users_notebook(Path(name).expanduser())
    recipes = all_recipes()
    if name not in recipes:
        error = unknown("recipe", name, recipes)
        raise UsageError(f"{error} For a notebook of your own, give its path, ending in .ipynb.")
    return recipes[name]
