"""The report of `advise`: where compile was tried, the lines to add, and what they gain."""

import textwrap
from pathlib import Path
from typing import Self

from ..core.formats import migrations, serialize
from ..core.formats.advice import AdviceData, Row
from ..core.formats.timings import spread
from ..core.system.files import safe_stem, write_new
from ..core.system.text import printable
from . import html, text
from .result import Result, save_with_page
from .sentences import sandbox
from .sentences.verdict import count

_NOT_TIMED_UNDER_EMULATION = (
    "Nothing was timed, because CUDA was emulated on the CPU. That says nothing about a GPU's "
    "speed or memory, and tests no CUDA kernel. Run advise on the GPUs to learn whether compiling "
    "pays."
)


class Advice(AdviceData):
    # These are the results of checking each order. They are not part of the JSON.
    results: list[Result]

    def with_results(self, results: list[Result]) -> Self:
        self.results = results
        return self

    def __str__(self) -> str:
        return f"{self.name}: " + (f"compile {self.advised}" if self.best else "no order passes")

    def __repr__(self) -> str:
        lines = [self.setup(), "", *text.aligned(self.table()), "", *self.remarks(), *self.change()]
        patch = f"\n\n{self.best.patch}\n" if self.best and self.best.patch else "\n"
        before, after = (textwrap.indent("\n".join(part), "  ") for part in (lines, self.ending()))
        return printable(f"{self}\n{before}{patch}{after}")

    def setup(self) -> str:
        blocks = f"repeated blocks: {self.blocks}" if self.blocks else "no repeated block"
        return (
            f"Stack: {self.stack}; {blocks}. Run: {self.world_size} × {self.device}, "
            f"{self.backend}, {self.hardware}, torch {self.versions['torch']}."
        )

    def table(self) -> list[list[str]]:
        memory = "Peak allocated" if self.device == "cuda" else "Peak resident"
        header = [
            "Order",
            "Verdict",
            "First step",
            "Step time over eager",
            memory,
            "Checkpoint keys",
        ]
        return [header, *map(_cells, [self.eager, *self.orders])]

    def remarks(self) -> list[str]:
        lines = [f"{row.name}: {row.reason}" for row in self.orders if row.verdict != "pass"]
        lines += [
            f"{row.name} is not timed: {row.not_timed}." for row in self.orders if row.not_timed
        ]
        return lines + [f"Warning: {found}" for found in (self.best.warnings if self.best else [])]

    def change(self) -> list[str]:
        """Return the sentences that introduce the patch, or say that none is needed."""
        if not (best := self.best):
            return []
        if not best.patch:
            return ["Keep the script as it is."]
        return [
            *self._removal(),
            f"Make this change to {' and '.join(best.places)}, and run check:",
        ]

    def _removal(self) -> list[str]:
        """Tell the user to turn off the script's own compile calls, if it has any."""
        places = ", ".join(self.own_compiles)
        return [f"First turn off the compile that happens at {places}."] if places else []

    def ending(self) -> list[str]:
        """Return the lines that follow the patch."""
        lines = sandbox.lines(self.files, self.network)
        files = [f"{label}: {sentences}" for label, sentences in lines.items()]
        return [*([self.payoff(self.best)] if self.best else []), *files]

    def payoff(self, row: Row) -> str:
        """Say whether the time that this order saves makes up for the time spent compiling."""
        if self.rehearsal:
            return _NOT_TIMED_UNDER_EMULATION
        if row.gain == "not timed":
            return "Whether compiling pays for itself is not known, since this order was not timed."
        where = "on these GPUs" if self.device == "cuda" else "on these CPUs"
        rounds = f"median and quartiles of {count(len(row.ratios), 'round')}"
        measured = f"A step takes {spread(row.ratios)} of eager's time ({rounds})."
        if steps := row.pays_after(self.eager):
            return f"Compiling pays for itself after {steps:,} steps, {where}. {measured}"
        if row.gain == "slower":
            return f"Compiling never pays for itself, {where}. {measured}"
        if row.gain == "faster":
            return f"Compiling makes a step faster, {where}. {measured}"
        return f"The difference from eager is within the noise, {where}. {measured}"

    def to_json(self) -> str:
        return serialize.dumps(self)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return serialize.load(cls, path, "advice", migrations.upgrade_files).with_results([])

    def save(self, directory: Path) -> None:
        """Write the JSON, an HTML page, the patch, and the result of each order's check."""
        for result in self.results:
            save_with_page(result, directory / "checks")
        path = write_new(
            directory / f"{safe_stem(f'advise.{self.name}')}.json", self.to_json().encode()
        )
        write_new(path.with_suffix(".html"), html.render("advice.html", result=self).encode())
        if self.best and self.best.patch:
            patch = "\n".join([*self._removal(), self.best.patch])
            write_new(path.with_suffix(".patch"), patch.encode(errors="surrogateescape"))


def _cells(row: Row) -> list[str]:
    warnings = f", {count(len(row.warnings), 'warning')}" if row.warnings else ""
    untimed = "not timed" if row.verdict == "pass" else ""
    return [
        row.name,
        f"{row.verdict or ''}{warnings}",
        "" if row.first_step is None else f"{row.first_step:.2f} s",
        untimed if row.gain == "not timed" else spread(row.ratios),
        f"{row.peak_bytes / 2**20:,.0f} MiB" if row.peak_bytes else "",
        {None: "", False: "plain", True: "_orig_mod."}[row.prefixed_keys],
    ]
