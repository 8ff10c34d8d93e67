"""Code that the site offers to copy runs when it is pasted after the names that it asks for."""

import ast
import re
import shutil
import textwrap

import pytest

from compile_cookbook.commands import cells
from compile_cookbook.commands.recipes import all_recipes
from scripts_as_copied import command_of, isolated
from snippets import EXAMPLES, REGION, example, needs, snippet
from undefined import undefined_names

EAGER = {"TORCHDYNAMO_DISABLE": "1"}
PROSE = {
    name: "\n".join(cells.source(c) for c in cells.read(recipe.path) if c["cell_type"] != "code")
    for name, recipe in all_recipes().items()
} | {path.name: path.read_text() for path in sorted(EXAMPLES.parent.glob("docs/*.md"))}


@pytest.mark.parametrize("page", PROSE)
def test_every_block_of_python_says_what_it_needs(page):
    for block in re.findall(r"(?ms)^```python\n(.*?)^```", PROSE[page]):
        assert undefined_names(block) <= set(needs(block)), block
        assert len(needs(block)) <= 4, block


def with_the_snippet_pasted(name):
    """Return the example, in which the snippet now runs with only the names that it asks for."""
    source, code = example(name).read_text(), snippet(name)
    last = list(REGION.finditer(source))[-1]
    indent = re.match(" *", last[0])[0]
    given = ", ".join(f"{one}={one}" for one in needs(code))
    defined = []
    for statement in ast.parse(textwrap.dedent(last[1])).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            defined.append(statement.name)
        else:
            names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            defined += [node.id for node in names if isinstance(node.ctx, ast.Store)]
    lines = [f"pasted = dict({given})", f"exec({code!r}, pasted)"]
    lines += [f"{one} = pasted.get({one!r})" for one in dict.fromkeys(defined)]
    return source[: last.start()] + textwrap.indent("\n".join(lines), indent) + source[last.end() :]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(all_recipes()) - {"xla"}))  # test_xla.py has XLA's.
def test_the_pasted_snippet_trains(name, tmp_path, marked_env):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    (tmp_path / example(name).name).write_text(with_the_snippet_pasted(name))
    # test_examples.py runs the same lines with compile on, which takes much longer.
    done = isolated(["bash", "-c", command_of(name)], tmp_path, marked_env | EAGER)
    assert done.returncode == 0 and "step 9: loss" in done.stdout, done.stdout + done.stderr
