"""Reading a sweep file as text, lists and mappings that remember their lines.

Values stay text. YAML's own guesses would read `010` as 8 and `1:30` as 90.
"""

import codecs
from pathlib import Path

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from ...core.errors import UsageError

_MOST_BYTES = 2**20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NULL = "tag:yaml.org,2002:null"


def mistake(node: Node, problem: object) -> UsageError:
    return UsageError(f"line {node.start_mark.line + 1}: {problem}")


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")  # What Windows calls ANSI.


def read(path: Path) -> list[Node]:
    """The file's documents, less any that are empty."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot be read: {error.strerror}.") from error
    if len(data) > _MOST_BYTES:
        raise UsageError("is over 1 MB, which no grid needs.")
    # Editors and web pages put in tabs and no-break spaces where YAML allows neither.
    typed = _decode(data)
    text = typed.expandtabs(4).replace("\N{NO-BREAK SPACE}", " ")
    try:
        return [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.tag != _NULL]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces or with tabs, and not with both." * ("\t" in typed)
        raise UsageError(f"line {line}: this is not valid YAML: {error.problem}.{hint}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"is not valid YAML: {str(error).splitlines()[0]}.") from error


def text(node: Node, what: str) -> str:
    if not isinstance(node, ScalarNode):
        raise mistake(node, f"{what} must be a single value, not a list or a mapping.")
    return "none" if node.tag == _NULL else str(node.value).strip()


def items(node: Node, what: str) -> list[Node]:
    """A list's items. Anything else stands for a list of one."""
    if not isinstance(node, SequenceNode):
        return [node]
    if not node.value:
        raise mistake(node, f"{what} is an empty list.")
    return list(node.value)


def mapping(node: Node | None, what: str) -> dict[str, tuple[Node, Node]]:
    """Each name's key and value."""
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
