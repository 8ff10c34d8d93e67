"""Turning a notebook into a page of the site.

A notebook is in the order in which it must run. A page is in the order in which it is read: the
rule, the code to copy, a picture and the table of results, then the reason and the traps. The code
that ran, and each check's report, are folded away.
"""

import itertools
import re
from html import escape
from pathlib import Path

import nbformat
from bs4 import BeautifulSoup, Tag
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

Cell = nbformat.NotebookNode
HARNESS = ("Install and parameters", "How the recipe is checked")
_FIRST = ("Why", "Traps")


def parse(html: str) -> BeautifulSoup:
    return BeautifulSoup(html, "html.parser")


def _tags(cell: Cell) -> list[str]:
    return cell.metadata.get("tags", [])


def outputs(cell: Cell) -> str:
    parts = []
    for output in cell.outputs:
        data = output.get("data", {"text/plain": output.get("text", "")})
        parts.append(data.get("text/html") or f"<pre>{escape(data['text/plain'])}</pre>")
    return f'<div class="cell-output">{"".join(parts)}</div>' if parts else ""


def first_picture(cells: list[Cell]) -> Cell | None:
    return next((cell for cell in cells if "picture" in _tags(cell) and cell.outputs), None)


def _fold(cells: list[Cell]) -> str:
    """Put cells behind one line for each check in them, which has its verdict and its label."""
    lines, body = [], []
    for cell in cells:
        code = highlight(cell.source, PythonLexer(), HtmlFormatter(nowrap=True))
        body.append(f'<div class="highlight"><pre><code>{code}</code></pre></div>')
        body.append("" if "show" in _tags(cell) else outputs(cell))
        for data in (output.get("data", {}) for output in cell.outputs):
            report = parse(data.get("text/html", ""))
            if headline := report.select_one(".cookbook-report .cookbook-headline"):
                headline["id"] = f"check-{data['text/plain'].partition(': ')[0]}"
                lines.append(str(headline))
    hint = "Show the code and the report" if lines else "Show the code"
    return (
        f'<details class="run" data-search-exclude=""><summary>{"".join(lines)}'
        f'<span class="hint">{hint}</span></summary>{"".join(body)}</details>'
    )


class NotebookPage:
    """`markdown` has a placeholder for each piece of HTML, which `fill` puts in after rendering."""

    def __init__(self, path: Path) -> None:
        self._path, self._pieces = path, list[str]()
        cells = nbformat.read(path, as_version=4).cells
        timings = (cell for cell in cells if "book.time(" in cell.source and "show" in _tags(cell))
        self._on_top = [one for one in (first_picture(cells), next(timings, None)) if one]
        sections = self._sections(cells)
        top = [*sections.pop(""), *(self._piece(outputs(cell)) for cell in self._on_top)]
        _, summary = sections.popitem()
        harness = [block for title in HARNESS for block in sections.pop(title, [])]
        first = [sections.pop(title) for title in _FIRST if title in sections]
        blocks = itertools.chain(top, summary, *first, *sections.values(), self._ending(harness))
        self.markdown = "\n\n".join(blocks).replace("](../../docs/", "](../../")

    def _piece(self, html: str) -> str:
        self._pieces.append(html)
        return f'<div data-piece="{len(self._pieces) - 1}"></div>'

    def _sections(self, cells: list[Cell]) -> dict[str, list[str]]:
        """Return the blocks of Markdown under each second-level heading."""
        sections: dict[str, list[str]] = {"": []}
        current = sections[""]
        for is_code, group in itertools.groupby(cells, key=lambda cell: cell.cell_type == "code"):
            if is_code:
                current += map(self._piece, self._code(list(group)))
                continue
            for block in re.split(r"(?m)^(?=## )", "\n\n".join(cell.source for cell in group)):
                if heading := re.match(r"## (.+)", block):
                    current = sections.setdefault(heading[1], [])
                current.append(block)
        return sections

    def _code(self, cells: list[Cell]) -> list[str]:
        folded = [cell for cell in cells if not {"picture", "summary"} & set(_tags(cell))]
        shown = (cell for cell in cells if {"picture", "summary", "show"} & set(_tags(cell)))
        in_place = [outputs(cell) for cell in shown if cell not in self._on_top]
        return [_fold(folded), *in_place] if folded else in_place

    def _ending(self, harness: list[str]) -> list[str]:
        name = self._path.stem
        command = f"compile-cookbook run {name}"
        how = "[Install the package](../../getting-started.md#install) and run this command"
        if name == "xla":
            command, how = "scripts/xla run", "Run this command in a clone of the repository"
        return [
            "## Run this page yourself",
            f"{how}, or [download the notebook]({name}/{name}.ipynb) and open it in Jupyter.",
            f"```sh\n{command}\n```",
            '<details class="set-up" markdown="1">\n'
            "<summary>The parameters, and how the recipe is checked</summary>",
            *(re.sub(r"(?m)^###? ", "#### ", block) for block in harness),
            "</details>",
        ]

    def fill(self, soup: BeautifulSoup) -> None:
        for place in soup.select("[data-piece]"):
            place.replace_with(parse(self._pieces[int(str(place["data-piece"]))]))
        for fold in soup.select("details.set-up details.run"):
            fold["open"] = ""
        for output in soup.select(".cell-output"):
            output["data-search-exclude"] = ""
        soup.select("blockquote")[0]["class"] = "evidence"
        _box_the_traps(soup)
        _link_the_summary(soup)


def _box_the_traps(soup: BeautifulSoup) -> None:
    box: Tag | None = None
    for element in [e for heading in soup.select("h2#traps") for e in heading.find_next_siblings()]:
        if element.name == "h2":
            break
        if element.name == "h3":
            box = element.wrap(soup.new_tag("div", attrs={"class": "admonition warning trap"}))
            element["class"] = "admonition-title"
        elif box:
            box.append(element.extract())


def _link_the_summary(soup: BeautifulSoup) -> None:
    """Let each check's name in the table lead to its code and its report."""
    for small in soup.select(".cookbook-summary small"):
        name, comma, rest = small.text.partition(",")
        link = soup.new_tag("a", href=f"#check-{name}", string=name)
        small.clear()
        small.extend([link, comma + rest])
