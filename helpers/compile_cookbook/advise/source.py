"""Reading a user's Python file, and describing changes to it that leave the rest as it is."""

import ast
import difflib
import io
import itertools
import tokenize
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.placements import Site


class CannotEdit(Exception):
    """The change has no place in this script. The message says why, for the user."""


@dataclass(frozen=True)
class Edit:
    file: str
    start: int  # The edit replaces the characters from `start` up to `stop`.
    stop: int
    text: str


def callee_name(call: ast.Call) -> str:
    """Return the last word of what is called, such as `AdamW` for `torch.optim.AdamW(...)`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


class Source:
    def __init__(self, file: str) -> None:
        data = Path(file).read_bytes()
        self.file, self.tree = file, ast.parse(data)
        self.encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        self.text = data.decode(self.encoding)
        self.lines = _lines(self.text)
        self.newline = "\r\n" if "\r\n" in self.text else "\n"
        self._starts = [0, *itertools.accumulate(map(len, self.lines))]
        nodes = ast.walk(self.tree)
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}

    @property
    def name(self) -> str:
        """The file's name in a patch, which is relative to the working directory if it can be."""
        path = Path(self.file)
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    def _offset(self, line: int, column: int) -> int:
        # The columns in a syntax tree count the bytes of UTF-8, and not characters.
        return self._starts[line - 1] + len(self.lines[line - 1].encode()[:column].decode())

    def start(self, node: ast.expr | ast.stmt | ast.keyword) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: ast.expr | ast.stmt | ast.keyword) -> int:
        return self._offset(node.end_lineno or 0, node.end_col_offset or 0)

    def text_of(self, node: ast.expr) -> str:
        return self.text[self.start(node) : self.end(node)]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])

    def scope(self, node: ast.AST) -> ast.AST:
        """Return the function that the node is in, or else the module."""
        kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.Module
        return next(one for one in self.ancestors(node) if isinstance(one, kinds))

    def calls(self) -> Iterator[ast.Call]:
        return (node for node in ast.walk(self.tree) if isinstance(node, ast.Call))

    def call_at(self, site: Site) -> ast.Call | None:
        """Python may report a method call as starting at its name, so only the end is compared."""
        ends = site.span[2:]
        return next((c for c in self.calls() if (c.end_lineno, c.end_col_offset) == ends), None)

    def statement_at(self, site: Site) -> ast.stmt | None:
        """Return the innermost statement that contains the site."""
        statements = (node for node in ast.walk(self.tree) if isinstance(node, ast.stmt))
        around = (
            node
            for node in statements
            if (node.lineno, node.col_offset) <= site.span[:2]
            and site.span[2:] <= (node.end_lineno or 0, node.end_col_offset or 0)
        )
        return max(around, key=lambda node: (node.lineno, node.col_offset), default=None)

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        """Return the list of statements that `statement` is one of."""
        fields = (value for _, value in ast.iter_fields(self._parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def indent(self, statement: ast.stmt) -> str:
        """Return the indentation of the statement's block."""
        first = self.block_of(statement)[0]
        before = self.lines[first.lineno - 1][: first.col_offset]
        if before.strip():
            raise CannotEdit(f"no line can be added at {self.name}:{statement.lineno}")
        return before

    def _added(self, index: int, indent: str, lines: Sequence[str]) -> Edit:
        step, offset = "\t" if "\t" in indent else "    ", self._starts[index]
        text = "".join(
            f"{indent if line else ''}{line.replace('    ', step)}{self.newline}" for line in lines
        )
        is_ended = index == 0 or self.lines[index - 1].endswith(("\n", "\r"))
        return Edit(self.file, offset, offset, text if is_ended else self.newline + text)

    def lines_before(self, statement: ast.stmt, lines: Sequence[str]) -> Edit:
        """The lines go above any comment that introduces the statement."""
        index = statement.lineno - 1
        if self.lines[index][: statement.col_offset].strip():
            raise CannotEdit(f"no line can be added at {self.name}:{statement.lineno}")
        ends = [one.end_lineno or 0 for one in self.block_of(statement) if one.lineno <= index]
        while index > max(ends, default=1) and self.lines[index - 1].lstrip().startswith("#"):
            index -= 1
        return self._added(index, self.indent(statement), lines)

    def lines_after(self, statement: ast.stmt, lines: Sequence[str]) -> Edit:
        return self._added(statement.end_lineno or 0, self.indent(statement), lines)

    def replace(self, node: ast.expr | ast.stmt, text: str) -> Edit:
        return Edit(self.file, self.start(node), self.end(node), text)

    def surround(self, node: ast.expr | ast.keyword, before: str, after: str) -> list[Edit]:
        start, end = self.start(node), self.end(node)
        return [Edit(self.file, start, start, before), Edit(self.file, end, end, after)]

    def remove_lines(self, first: int, last: int) -> Edit:
        return Edit(self.file, self._starts[first - 1], self._starts[last], "")

    def remove(self, statements: Sequence[ast.stmt]) -> Iterator[Edit]:
        """Remove the statements, together with any `if` or `for` that holds nothing else."""
        gone = dict.fromkeys(statements)
        for parent in (parent for one in statements for parent in self.ancestors(one)):
            if not isinstance(parent, ast.If | ast.For) or parent.orelse:
                continue
            is_elif = self.text.startswith("elif", self.start(parent))
            if all(one in gone for one in parent.body) and not is_elif:
                gone[parent] = None
        for statement in (one for one in gone if self._parents[one] not in gone):
            block, lines = self.block_of(statement), (statement.lineno, statement.end_lineno)
            others = [one for one in block if one is not statement]
            is_last_left = statement is block[-1] and all(one in gone for one in others)
            if is_last_left or any(o.lineno in lines or o.end_lineno in lines for o in others):
                yield self.replace(statement, "pass")
            else:
                yield self.remove_lines(statement.lineno, statement.end_lineno or 0)

    def set_keywords(self, call: ast.Call, values: Mapping[str, str]) -> list[Edit]:
        """Make the call pass these keyword arguments, whose values are source text."""
        named = {keyword.arg: keyword.value for keyword in call.keywords}
        edits = [self.replace(named[name], values[name]) for name in values if name in named]
        new = {name: value for name, value in values.items() if name not in named}
        return edits + self._add_keywords(call, new) if new else edits

    def _add_keywords(self, call: ast.Call, values: Mapping[str, str]) -> list[Edit]:
        # In another configuration, a dictionary that is passed with ** may have these keys already.
        if passed := [keyword.value for keyword in call.keywords if keyword.arg is None]:
            items = "".join(f', "{name}": {value}' for name, value in values.items())
            if isinstance(passed[-1], ast.BoolOp | ast.IfExp):
                return self.surround(passed[-1], "{**(", f"){items}}}")
            return self.surround(passed[-1], "{**", f"{items}}}")
        added, closing = [f"{name}={value}" for name, value in values.items()], self.end(call) - 1
        given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        if not given:
            return [Edit(self.file, closing, closing, ", ".join(added))]
        last = max(given, key=self.start)
        if self.end(last) > closing:  # A generator shares the brackets of the call.
            return self.surround(last, "(", f", {', '.join(added)})")
        rest = self.text[self.end(last) : closing]
        if rest.lstrip().startswith(")"):  # The last argument is in brackets of its own.
            comma = "" if rest.rstrip().endswith(",") else ","
            return [Edit(self.file, closing, closing, f"{comma} {', '.join(added)}")]
        before = self.lines[last.lineno - 1][: last.col_offset]
        gap = " " if before.strip() else self.newline + before
        text = "".join(f",{gap}{one}" for one in added)
        return [Edit(self.file, self.end(last), self.end(last), text)]

    def imports(self, line: str, name: str) -> list[Edit]:
        """Add the import statement `line`, unless the top of the file already defines `name`."""
        found = [node for node in self.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        bound = (alias.asname or alias.name.split(".")[0] for node in found for alias in node.names)
        if name in bound:
            return []
        if not found:
            is_documented = ast.get_docstring(self.tree) is not None
            return [self.lines_before(self.tree.body[is_documented], [line])]
        definitions = ast.FunctionDef | ast.ClassDef
        limit = min((n.lineno for n in self.tree.body if isinstance(n, definitions)), default=None)
        early = [node for node in found if limit is None or node.lineno < limit]
        return [self.lines_after((early or found)[-1], [line])]

    def unused_name(self, wanted: str) -> str:
        used = {node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)}
        names = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(2)))
        return next(name for name in names if name not in used)


class Sources(dict[str, Source]):
    """Each file is read once, so every patch is made from the same text."""

    def __missing__(self, file: str) -> Source:
        return self.setdefault(file, Source(file))


class Patch:
    """Edits to some files, as their new contents and as a diff."""

    def __init__(self, sources: Sources, edits: Iterable[Edit]) -> None:
        by_file = defaultdict[str, list[Edit]](list)
        for edit in dict.fromkeys(edits):
            by_file[edit.file].append(edit)
        self._texts = {sources[f]: _edited(sources[f], found) for f, found in by_file.items()}

    @property
    def files(self) -> tuple[tuple[str, bytes], ...]:
        return tuple((one.file, text.encode(one.encoding)) for one, text in self._texts.items())

    @property
    def diff(self) -> str:
        lines = (
            line
            for one, text in self._texts.items()
            for line in difflib.unified_diff(one.lines, _lines(text), one.name, one.name, n=2)
        )
        no_newline = "\n\\ No newline at end of file\n"
        return "".join(line if line.endswith("\n") else line + no_newline for line in lines)

    def _opcodes(self, source: Source) -> list[tuple[str, int, int, int, int]]:
        new = _lines(self._texts[source])
        return list(difflib.SequenceMatcher(None, source.lines, new, False).get_opcodes())

    @property
    def places(self) -> list[str]:
        return [
            f"{one.name}, " + (f"after line {first}" if how == "insert" else f"line {first + 1}")
            for one in self._texts
            for how, first, *_ in self._opcodes(one)
            if how != "equal"
        ]

    def original_lines(self) -> dict[tuple[str, int], int]:
        """Map each file and line of the patched text to that line's number before the patch."""
        return {
            (one.file, line + 1): max(1, min(first + line - new_first + 1, last))
            for one in self._texts
            for _, first, last, new_first, new_last in self._opcodes(one)
            for line in range(new_first, new_last)
        }


def _edited(source: Source, edits: list[Edit]) -> str:
    parts, done = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.stop)):
        if edit.start < done:
            raise CannotEdit(f"it would change the same code in {source.name} as another change")
        parts += [source.text[done : edit.start], edit.text]
        done = edit.stop
    text = "".join(parts) + source.text[done:]
    try:
        ast.parse(text)
    except SyntaxError as error:
        raise CannotEdit(f"it does not fit the code near {source.name}:{error.lineno}") from None
    return text
