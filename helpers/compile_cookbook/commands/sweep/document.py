"""Reading a sweep file as text, lists and mappings that remember their lines.

Values stay text. YAML's own guesses would read `010` as 8 and `1:30` as 90.
"""

import codecs
from pathlib import Path

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from ...core.errors import UsageError

_MOST_BYTES = 2**20
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NULL = "tag:yaml.org,2002:null"


def mistake(node: Node, problem: object) -> UsageError:
    """Build a usage error that names the line of `node`."""
    return UsageError(f"line {node.start_mark.line + 1}: {problem}")


def _decode(data: bytes) -> str:
    encoding = next(
        (name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8-sig"
    )
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")  # Windows calls this encoding ANSI.


def read(path: Path) -> list[Node]:
    """Return the file's YAML documents, leaving out any that are empty."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot be read: {error.strerror}.") from error
    if len(data) > _MOST_BYTES:
        raise UsageError("is over 1 MB, which no grid needs.")
    # Editors and web pages put in tabs and no-break spaces where YAML allows neither.
    original = _decode(data)
    text = original.expandtabs(4).replace("\N{NO-BREAK SPACE}", " ")
    try:
        return [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.tag != _NULL]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces or with tabs, and not with both." if "\t" in original else ""
        raise UsageError(f"line {line}: this is not valid YAML: {error.problem}.{hint}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"is not valid YAML: {str(error).splitlines()[0]}.") from error


def text(node: Node, what: str) -> str:
    """Return a single value as text. `what` names the value in an error message."""
    if not isinstance(node, ScalarNode):
        raise mistake(node, f"{what} must be a single value, not a list or a mapping.")
    return "none" if node.tag == _NULL else str(node.value).strip()


def items(node: Node, what: str) -> list[Node]:
    """Return the items of a list. Any other node is treated as a list of one item."""
    if not isinstance(node, SequenceNode):
        return [node]
    if not node.value:
        raise mistake(node, f"{what} is an empty list.")
    return list(node.value)


def mapping(node: Node | None, what: str) -> dict[str, tuple[Node, Node]]:
    """Return the key node and the value node for each name in a mapping."""
    if node is None or node.tag == _NULL:
        return {}
    if not isinstance(node, MappingNode):
        raise mistake(node, f"{what} must be a mapping, with a `name: value` on each line.")
    found: dict[str, tuple[Node, Node]] = {}
    for key, value in node.value:
        if (name := text(key, "A name")) in found:
            raise mistake(key, f"{name} is given twice.")
        found[name] = key, value
    return found
