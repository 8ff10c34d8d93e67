"""The code that pages show, cut from the scripts in examples/, so that it is code that runs."""

import ast
import re
import textwrap
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
_REGION = re.compile(r"^ *# begin recipe\n(.*?)^ *# end recipe$", re.DOTALL | re.MULTILINE)


def _imports(source: str, used: set[str]) -> list[str]:
    """The script's imports, less the names that are not in `used`."""
    lines = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            node.names = [name for name in node.names if (name.asname or name.name) in used]
            lines += [ast.unparse(node)] if node.names else []
    return lines


def snippet(name: str) -> str:
    """What stands between `# begin recipe` and `# end recipe`, with the imports that it needs."""
    source = (EXAMPLES / f"{name}.py").read_text(encoding="utf-8")
    code = "\n\n".join(textwrap.dedent(region).strip() for region in _REGION.findall(source))
    if not code:
        raise ValueError(f"examples/{name}.py has no `# begin recipe` and `# end recipe`.")
    used = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
    return "\n\n".join(filter(None, ["\n".join(_imports(source, used)), code])) + "\n"


def fill(lead: str, name: str) -> str:
    """A page's first cell, with its script's snippet in its `python` block."""
    block = f"```python\n{snippet(name)}```"
    return re.sub(r"```python\n.*?```", lambda _: block, lead, count=1, flags=re.DOTALL)
