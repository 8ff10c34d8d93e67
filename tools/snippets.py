"""The code that pages show, cut from the scripts in examples/, so that it is code that runs."""

import ast
import re
import textwrap
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
REGION = re.compile(r"^ *# begin recipe\n(.*?)^ *# end recipe$", re.DOTALL | re.MULTILINE)
# This comment opens a snippet. The names between backticks are those that the reader supplies.
_NEEDS = re.compile(r"\A# Needs:.*\n(?:#.*\n)*\n*")


def example(name: str) -> Path:
    return EXAMPLES / f"train_{name}.py"


def needs(code: str) -> list[str]:
    """Return the names that a snippet says it needs."""
    comment = _NEEDS.match(code)
    return re.findall(r"`(\w+)`", comment[0]) if comment else []


def _imports(source: str, used: set[str]) -> list[str]:
    """The script's imports, less the names that are not in `used`."""
    lines = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            node.names = [
                name for name in node.names if (name.asname or name.name.split(".")[0]) in used
            ]
            line = ast.unparse(node)
            if len(line) > 88 and isinstance(node, ast.ImportFrom):
                names = "".join(f"    {ast.unparse(name)},\n" for name in node.names)
                line = f"from {node.module} import (\n{names})"
            lines += [line] if node.names else []
    return lines


def snippet(name: str) -> str:
    """What stands between `# begin recipe` and `# end recipe`, with the imports that it needs."""
    source = example(name).read_text(encoding="utf-8")
    code = "\n\n".join(textwrap.dedent(region).strip() for region in REGION.findall(source))
    if not code:
        raise ValueError(f"examples/train_{name}.py has no `# begin recipe` and `# end recipe`.")
    comment = found[0] if (found := _NEEDS.match(code)) else ""
    used = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
    head = "\n".join([*comment.strip().splitlines(), *_imports(source, used)])
    return "\n\n".join(filter(None, [head, code.removeprefix(comment)])) + "\n"


def fill(lead: str, name: str) -> str:
    """A page's first cell, with its script's snippet in its last `python` block."""
    before, fence, rest = lead.rpartition("```python\n")
    return f"{before}{fence}{snippet(name)}```{rest.partition('```')[2]}"
