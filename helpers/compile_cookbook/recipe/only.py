"""The `only` parameter, which cuts a notebook down to what one of its checks needs."""

import ast
import symtable
import sys
from collections.abc import Callable, Iterator

_CHECKS = ("check", "report")


def _calls(node: ast.AST, book: str, methods: tuple[str, ...]) -> list[ast.Call]:
    wanted = [f"{book}.{method}" for method in methods]
    calls = (one for one in ast.walk(node) if isinstance(one, ast.Call))
    return [call for call in calls if ast.unparse(call.func) in wanted]


def checks_in(node: ast.AST, book: str = "book") -> Iterator[tuple[str | None, ast.Call]]:
    """Yield each call that runs a check, with the check's name if the code spells it out."""
    for call in _calls(node, book, _CHECKS):
        first = call.args[0] if call.args else None
        yield (str(first.value) if isinstance(first, ast.Constant) else None), call


def book_made_in(cell: ast.Module) -> str | None:
    """Name the variable to which a cell assigns `Cookbook.from_notebook(...)`."""
    for one in cell.body:
        if isinstance(one, ast.Assign) and "Cookbook.from_notebook(" in ast.unparse(one.value):
            return ast.unparse(one.targets[0])
    return None


def _names(statement: ast.stmt, context: type[ast.expr_context]) -> set[str]:
    """Return the globals that a statement reads (`ast.Load`) or sets (`ast.Store`).

    A definition counts as reading the globals in its body, since it is useless without them.
    """
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        scope = symtable.symtable(ast.unparse(statement), "<cell>", "exec")
        return {statement.name} if context is ast.Store else set(_globals_of(scope))
    return {name.id for name in _globals_in(statement) if isinstance(name.ctx, context)}


def _globals_of(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (s.get_name() for s in scope.get_symbols() if s.is_global() and s.is_referenced())
    for inner in scope.get_children():
        yield from _globals_of(inner)


def _globals_in(node: ast.AST, local: frozenset[str] = frozenset()) -> Iterator[ast.Name]:
    """Yield the names in `node`, except for a comprehension's variables and a lambda's."""
    if isinstance(node, ast.Name) and node.id not in local:
        yield node
    for clause in getattr(node, "generators", []):
        local |= {one.id for one in ast.walk(clause.target) if isinstance(one, ast.Name)}
    if isinstance(node, ast.Lambda):
        local |= {one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)}
    for child in ast.iter_child_nodes(node):
        yield from _globals_in(child, local)


class OnlyOneCheck(ast.NodeTransformer):
    """Give it a notebook's cells in their order.

    It removes the other checks, the timings, the code that uses their results, and the cells that
    come after the check. The summary stays, and so do later assertions about the check's result
    and the cells that undo `only` in Jupyter.
    """

    def __init__(self, check: str, book_name: Callable[[], str] = lambda: "book") -> None:
        self._check, self._book_name, self._has_run = check, book_name, False
        # These are the names that the statements left out so far would have set.
        self._missing: set[str] = set()
        self._results: set[str] = set()  # The check's own statement sets these names.

    def visit_Module(self, cell: ast.Module) -> ast.Module:
        if book_made_in(cell) or any("only" in _names(one, ast.Store) for one in cell.body):
            return cell
        self._book = self._book_name()
        has_the_check = self._check in dict(checks_in(cell, self._book))
        if self._has_run and not has_the_check:
            kept = [one for one in cell.body if self._keeps_afterwards(one)]
        else:
            kept = [one for one in cell.body if self._keeps(one, has_the_check)]
        self._has_run |= has_the_check
        return ast.Module(kept, [])

    def _keeps_afterwards(self, statement: ast.stmt) -> bool:
        if _calls(statement, self._book, ("summary",)):
            return True
        reads = _names(statement, ast.Load)
        if isinstance(statement, ast.Assert) and reads & self._results:
            return not reads & self._missing
        self._missing |= _names(statement, ast.Store)
        return False

    def _keeps(self, statement: ast.stmt, has_the_check: bool) -> bool:
        is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        names = set() if is_definition else set(dict(checks_in(statement, self._book)))
        reads = _names(statement, ast.Load)
        # A check whose name is computed stays, and the Cookbook skips it if it is another one.
        runs_others = bool(names) and not names & {self._check, None}
        runs_others |= "check_script" in reads and not (has_the_check or is_definition)
        runs_others |= not is_definition and bool(_calls(statement, self._book, ("time",)))
        if runs_others or self._missing & reads:
            self._missing |= _names(statement, ast.Store)
            return False
        self._missing -= _names(statement, ast.Store)
        if self._check in names:
            self._results = _names(statement, ast.Store)
        return True


def apply_to_later_cells(check: str | None, book: object) -> None:
    """Have IPython run only `check` from the next cell on, or everything if it is None."""
    ipython = sys.modules.get("IPython")
    if not (shell := ipython and ipython.get_ipython()):
        return
    others = (one for one in shell.ast_transformers if not isinstance(one, OnlyOneCheck))
    shell.ast_transformers = list(others)

    def book_name() -> str:
        """IPython also keeps a cell's value under names that start with an underscore."""
        names = (name for name, value in shell.user_ns.items() if value is book)
        return next((name for name in names if not name.startswith("_")), "book")

    if check is not None:
        shell.ast_transformers.append(OnlyOneCheck(check, book_name))
