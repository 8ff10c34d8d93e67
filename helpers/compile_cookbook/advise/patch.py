"""This module turns a placement into a diff that the script's author can apply."""

import ast
import difflib
import tokenize
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ..core.placements import Insertion, Placement, Site
from .placements import backend_argument


@dataclass(frozen=True)
class _Edit:
    start: int  # The edit replaces lines[start:stop] of the file.
    stop: int
    lines: list[str]
    place: str


def _patch_name(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


class _Source:
    def __init__(self, file: str) -> None:
        with tokenize.open(file) as opened:
            self.lines = opened.readlines()
        self.name, self.tree = _patch_name(file), ast.parse(Path(file).read_bytes())

    def _indent(self, node: ast.stmt) -> str | None:
        """Return the statement's indentation, or None if no line can be inserted before it.

        That is the case for an `elif`, and for the assignment in `if ddp: model = DDP(model)`.
        """
        before = self.lines[node.lineno - 1][: node.col_offset]
        is_elif = self.lines[node.lineno - 1][node.col_offset :].startswith("elif ")
        return None if before.strip() or (is_elif and isinstance(node, ast.If)) else before

    def _added(self, index: int, indent: str, lines: list[str], place: str) -> _Edit:
        step = "\t" if "\t" in indent else "    "
        return _Edit(
            index, index, [f"{indent}{line.replace('    ', step)}\n" for line in lines], place
        )

    def insert(self, insertion: Insertion) -> _Edit:
        """Add the lines before the innermost statement at the site that starts its own line."""
        if insertion.site.in_class:
            return self._configure_model(insertion)
        line = insertion.site.span[0]
        statements = (node for node in ast.walk(self.tree) if isinstance(node, ast.stmt))
        around = (node for node in statements if node.lineno <= line <= (node.end_lineno or 0))
        node = max((n for n in around if self._indent(n) is not None), key=lambda n: n.lineno)
        place = f"{self.name}, before line {node.lineno}"
        return self._added(node.lineno - 1, self._indent(node) or "", [*insertion.lines], place)

    def _configure_model(self, insertion: Insertion) -> _Edit:
        """Add the lines to the end of a LightningModule's hook, and define the hook if needed."""
        name, lines = insertion.site.in_class, [*insertion.lines]
        classes = (node for node in ast.walk(self.tree) if isinstance(node, ast.ClassDef))
        owner = next(node for node in classes if node.name == name)
        methods = {node.name: node for node in owner.body if isinstance(node, ast.FunctionDef)}
        hook, own = "configure_model", methods.get("configure_model")
        if own and any(isinstance(node, ast.Return) for node in ast.walk(own)):
            hook = "on_fit_start"  # The end of configure_model may never be reached.
        if method := methods.get(hook):
            last, place = method.body[-1], f"{self.name}, at the end of {name}.{hook}"
        else:
            last, place = owner.body[-1], f"{self.name}, as a new method of {name}"
            body = [f"super().{hook}()", *lines]
            lines = ["", f"def {hook}(self):", *(f"    {line}" for line in body)]
        edit = self._added(last.end_lineno or 0, self._indent(last) or "", lines, place)
        edit.lines[:] = [line if line.strip() else "\n" for line in edit.lines]
        return edit

    def wrap(self, site: Site, placement: Placement) -> _Edit:
        """Put `torch.compile(...)` around the DDP call at `site`, or around its model argument."""

        def span(node: ast.expr) -> tuple[int, int, int, int]:
            return node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0

        calls = (node for node in ast.walk(self.tree) if isinstance(node, ast.Call))
        call = next(node for node in calls if span(node)[2:] == site.span[2:])
        given = [*call.args, *(k.value for k in call.keywords if k.arg in ("module", None))]
        first, column, last, end = span(given[0] if placement.wrap == "inside" else call)
        # The column offsets in an AST count bytes, not characters.
        lines = [line.encode() for line in self.lines[first - 1 : last]]
        rest = f", {argument}" if (argument := backend_argument(placement.backend)) else ""
        lines[-1] = lines[-1][:end] + f"{rest})".encode() + lines[-1][end:]
        lines[0] = lines[0][:column] + b"torch.compile(" + lines[0][column:]
        place = f"{self.name}, in line {first}"
        return _Edit(first - 1, last, [line.decode() for line in lines], place)


def patch(placement: Placement) -> tuple[str, list[str]]:
    """Return a unified diff, and a description of where each of its changes goes."""
    changes: dict[str, list[Insertion | Site]] = defaultdict(list)
    for insertion in placement.insertions:
        changes[insertion.site.file].append(insertion)
    for call in placement.ddp_calls:
        changes[call.file].append(call)
    diff, places = list[str](), list[str]()
    for file, wanted in changes.items():
        source = _Source(file)
        edits = [
            source.insert(c) if isinstance(c, Insertion) else source.wrap(c, placement)
            for c in wanted
        ]
        lines = source.lines.copy()
        for edit in sorted(edits, key=lambda edit: edit.start, reverse=True):
            lines[edit.start : edit.stop] = edit.lines
        diff += difflib.unified_diff(source.lines, lines, source.name, source.name, n=1)
        places += [edit.place for edit in edits]
    ended = (
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in diff
    )
    return "".join(ended), list(dict.fromkeys(places))
