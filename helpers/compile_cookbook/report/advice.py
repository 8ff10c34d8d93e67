"""The report of `advise`: the finding, the patch, what was tried, and what holds the job back."""

import textwrap
from pathlib import Path
from typing import Self

from ..core.formats import migrations, serialize
from ..core.formats.advice import AdviceData, Breakdown, Row, choose, is_for_debugging
from ..core.formats.timings import spread
from ..core.system.files import safe_stem, write_new
from ..core.system.text import printable
from . import events, html, text
from .pictures import Pictures, step
from .result import Result, save_with_page
from .sentences import advice as wording
from .sentences import sandbox
from .sentences.verdict import count


def _indented(lines: list[str]) -> str:
    return textwrap.indent("\n".join(lines), "  ")


class Advice(AdviceData):
    # The result of each row's check, and then those of the full checks. They are not in the JSON.
    results: list[Result]

    def with_results(self, results: list[Result]) -> Self:
        self.results = results
        return self

    def __str__(self) -> str:
        return f"{self.name}: {wording.headline(self)}"

    def __repr__(self) -> str:
        sections = [f"{self}\n{_indented([self.setup(), *self.change()])}"]
        if self.best and self.best.patch:
            sections.append(self.best.patch.removesuffix("\n"))
        parts = self.breakdown_table()
        breaks = events.as_text(self.explained.ranks) if self.explained else []
        groups = [
            self.about_the_change(),
            [*text.aligned(self.table()), *self.remarks()] if self.orders else [],
            [*text.aligned(parts), self.what_holds_it_back()] if parts else [],
            [f"{self.events_title()}:", *breaks] if breaks else [],
            ["Not tried:", *(f"  {line}" for line in self.left_out())] if self.not_tried else [],
            self.ending(),
        ]
        return printable("\n\n".join([*sections, *(_indented(one) for one in groups if one)]))

    def setup(self) -> str:
        blocks = f"repeated blocks: {self.blocks}" if self.blocks else "no repeated block"
        return (
            f"Stack: {self.stack}; {blocks}. Run: {self.world_size} × {self.device}, "
            f"{self.backend}, {self.hardware}, torch {self.versions['torch']}."
        )

    def change(self) -> list[str]:
        return [wording.introduction(self, self.best)] if self.best else []

    def about_the_change(self) -> list[str]:
        """Return the lines that follow the patch."""
        late = ["The time budget ran out. Raise --budget to finish."] if self.out_of_time else []
        if not (best := self.best):
            return late
        checked = (
            " ".join(self.checked) or "It was checked only over its first steps, so run check."
        )
        if (
            self.finding
            and is_for_debugging(self.backend)
            and not best.has_no_compile
            and best.patch
        ):
            checked += f" {wording.other_backend(self.backend)}"
        checked = "" if best.has_no_compile and not best.patch else checked
        warnings = (f"Warning: {found}" for found in best.warnings)
        lines = [checked, *wording.speed(self, best), *late, *warnings, *self.switches]
        return list(filter(None, lines))

    def table(self) -> list[list[str]]:
        """Return the table of candidates, without the columns that would be empty."""
        memory = "Peak allocated" if self.device == "cuda" else "Peak resident"
        header = ["Tried", "Verdict", "Step time over eager", "Graphs", "Breaks", "Recompiles"]
        header += ["Compiled", "First step", memory, "Checkpoint keys"]
        rows = [_cells(row, is_eager=row is self.eager) for row in (self.eager, *self.orders)]
        if not self.eager.first_step:
            rows = rows[1:]
        filled = [index for index in range(len(header)) if any(row[index] for row in rows)]
        return [[row[index] for index in filled] for row in (header, *rows)]

    def remarks(self) -> list[str]:
        lines = []
        if start := next((row.builds_on for row in self.orders if row.builds_on), None):
            lines.append(
                f'The rows with + start from "{start}". Each adds one change to those that were '
                f"kept before it."
            )
        for row in self.orders:
            if row.why_tried:
                outcome = f"It was kept {row.why_kept}".strip() if row.kept else "It was not kept"
                lines.append(f"{row.name}: This was tried because {row.why_tried}. {outcome}.")
            if not row.trains_correctly:
                lines.append(f"{row.name}: {row.reason}")
            if row.not_timed:
                lines.append(f"{row.name} is not timed: {row.not_timed}.")
        return lines

    def left_out(self) -> list[str]:
        """Return a line for each reason that candidates were not tried."""
        names: dict[str, list[str]] = {}
        for name, why in self.not_tried.items():
            names.setdefault(why, []).append(name)
        return [f"{', '.join(these)}: {why[0].upper()}{why[1:]}." for why, these in names.items()]

    @property
    def explained(self) -> Row | None:
        """The row whose graph breaks and recompiles are listed."""
        compiled = [row for row in self.orders if row.ranks and not row.has_no_compile]
        first = choose([row for row in compiled if not row.builds_on]) or next(iter(compiled), None)
        return self.best if self.best in compiled else first

    def events_title(self) -> str:
        assert self.explained is not None
        which = "with the patch" if self.explained is self.best else f"of {self.explained.name}"
        which = which if self.explained.patch else "as written"
        return f"The graph breaks and recompiles {which}, with the most costly first"

    def breakdowns(self) -> list[tuple[str, Breakdown]]:
        named = [("Eager", self.eager)]
        if self.original is not self.eager:
            named.append(("As written", self.original))
        if self.best and self.best.has_no_compile and self.explained not in (None, self.original):
            named.append(("Compiled", self.explained or self.best))
        if self.best and self.best.patch:
            named.append(("With the patch", self.best))
        return [(name, row.breakdown) for name, row in named if row.breakdown]

    def breakdown_table(self) -> list[list[str]]:
        if not (runs := self.breakdowns()):
            return []
        rows = [["Where a step's time goes", *(name for name, _ in runs)]]
        for part, title in wording.PARTS.items():
            cells = (
                f"{1e3 * getattr(one, part):,.1f} ms ({one.share(part):.0%})" for _, one in runs
            )
            rows.append([title, *cells])
        return rows

    def what_holds_it_back(self) -> str:
        name, parts = self.breakdowns()[-1]
        about = "" if self.waits_for_data else f"{name}: "
        compiled = self.explained.breakdown if self.explained else None
        if self.best and self.best.has_no_compile and compiled and self.eager.breakdown:
            about = f"{wording.why_compile_is_left_out(self.eager.breakdown, compiled)} {about}"
        return about + wording.what_holds_it_back(self, parts)

    def ending(self) -> list[str]:
        lines = sandbox.lines(self.files, self.network)
        return [f"{label}: {sentences}" for label, sentences in lines.items()]

    def to_json(self) -> str:
        return serialize.dumps(self)

    def to_html(self) -> str:
        pairs = zip(self.orders, self.results, strict=False)
        drawn = [result for row, result in pairs if row is self.explained]
        return html.render(
            "advice.html",
            result=self,
            bars=step.draw(self.breakdowns()) if self.breakdowns() else "",
            nesting=Pictures([*drawn], "nesting")._repr_html_() if drawn else "",
        )

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return serialize.load(cls, path, "advice", migrations.upgrade_files).with_results([])

    def save(self, directory: Path) -> None:
        """Write the JSON, an HTML page, the patch, and the result of each check."""
        for result in self.results:
            save_with_page(result, directory / "checks")
        stem = safe_stem(f"advise.{self.name}")
        path = write_new(directory / f"{stem}.json", self.to_json().encode())
        write_new(path.with_suffix(".html"), self.to_html().encode())
        if self.best and self.best.patch:
            write_new(path.with_suffix(".patch"), self.best.patch.encode(errors="surrogateescape"))


def _cells(row: Row, *, is_eager: bool) -> list[str]:
    verdict = "correct" if row.has_no_compile and row.trains_correctly else row.verdict or ""
    warnings = f", {count(len(row.warnings), 'warning')}" if row.warnings else ""
    ranks = [facts for facts in row.ranks if facts.losses]
    listed = events.ranked(ranks)
    counts = (
        [
            str(max(facts.graphs for facts in ranks)),
            str(sum(event.title.startswith("Graph break") for event in listed)),
            str(max(len(facts.recompiles) for facts in ranks)),
            f"{min(facts.compiled_share for facts in ranks):.0%}",
        ]
        if ranks
        else [""] * 4
    )
    return [
        f"+ {row.name}" if row.builds_on else row.name,
        f"{verdict}{warnings}",
        "" if is_eager or row.gain == "not timed" else spread(row.ratios),
        *counts,
        "" if row.first_step is None else f"{row.first_step:.2f} s",
        f"{row.peak_bytes / 2**20:,.0f} MiB" if row.peak_bytes else "",
        "_orig_mod." if row.prefixed_keys else "",
    ]
