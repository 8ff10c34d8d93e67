"""The results and timings that users get. They display as reports, and save as JSON."""

from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

from ..core.formats import migrations, serialize
from ..core.formats.results import Note, Remark, ResultData
from ..core.formats.timings import FOLDER, TimingData
from ..core.settings import Settings
from ..core.system.files import safe_stem, write_new
from ..core.system.text import printable
from . import facts, html, text
from .buckets import BucketTable
from .sentences import verdict as wording


class Result(ResultData):
    """The result of one check. It displays as a report, and `print` gives `name: verdict`."""

    def __str__(self) -> str:
        """Return `name: verdict`, and for a script also the number of warnings.

        A recipe's line has only the verdict, because a notebook may store it for nbval to compare.
        """
        is_script = self.arguments is not None
        return self.heading if is_script else f"{printable(self.name)}: {self.verdict}"

    @property
    def heading(self) -> str:
        """The first line of the report, such as `train.py: pass, with 1 warning`."""
        return facts.heading(self)

    def __repr__(self) -> str:
        return text.result(self)

    def _repr_html_(self) -> str:
        return html.render("result.html", result=self)

    @property
    def headline(self) -> str:
        """`name: verdict` and, for an error, how its message starts, with no figures in it."""
        if self.verdict != "error":
            return str(self)
        return f"{self} ({wording.error_start(self.failures[0])})"

    @property
    def held_share(self) -> float:
        """The share of the parameters that a rank holds, on average."""
        return sum(facts.held_share for facts in self.ranks) / max(1, len(self.ranks))

    @property
    def checkpoint_loads(self) -> bool:
        """Whether the checkpoint passed to `job.record_checkpoint` loads into the plain model and
        gives it the trained weights.
        """
        return {facts.checkpoint_loads for facts in self.ranks} - {None} == {True}

    def buckets(self) -> object:
        """Return a table that shows DDPOptimizer's pieces beside DDP's own buckets."""
        return BucketTable(self.ranks[0])

    def to_json(self) -> str:
        return serialize.dumps(self, exclude={"returned", "logs"})

    def save(self, directory: Path, stem: str | None = None) -> Path:
        """Write the JSON under a name that no other result has, and the logs beside it."""
        path = _save(self, directory, stem)
        for label, log in self.logs.items():
            if log:
                (directory / "logs").mkdir(exist_ok=True)
                write_new(directory / "logs" / f"{path.stem}.{label}.log", log.encode())
        return path

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return serialize.load(cls, path, "a result", migrations.upgrade_result)


class Timing(TimingData):
    """The step times of several variants, which took turns to run. It displays as a report."""

    def __repr__(self) -> str:
        return text.timing(self)

    def _repr_html_(self) -> str:
        return html.render("timing.html", timing=self)

    def to_json(self) -> str:
        return serialize.dumps(self, indent=None)

    def save(self, results_dir: Path) -> Path:
        return _save(self, results_dir / FOLDER)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return serialize.load(cls, path, "a timing")


def _save(found: Result | Timing, directory: Path, stem: str | None = None) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    stem = stem or safe_stem(f"{found.recipe}.{found.name}")
    return write_new(directory / f"{stem}.json", found.to_json().encode())


def save_with_page(result: Result, directory: Path, stem: str | None = None) -> None:
    """Save the JSON and the logs, and write the report beside them as an HTML page."""
    page = html.render("page.html", result=result, alone=True)
    write_new(result.save(directory, stem).with_suffix(".html"), page.encode())


def new_result(settings: Settings, **values: Any) -> Result:
    """Build a result. A field that is not in `values` comes from the setting of that name."""
    shared = (item.name for item in fields(Result) if hasattr(settings, item.name))
    return Result(**{name: getattr(settings, name) for name in shared} | values)


def with_notes(result: Result, remarks: Iterable[Remark]) -> Result:
    """Return a copy of the result with a note added for each remark."""
    new = list(remarks)
    kinds = [*result.note_kinds, *(Note(remark.kind) for remark in new)]
    return replace(result, notes=[*result.notes, *map(wording.sentence, new)], note_kinds=kinds)
