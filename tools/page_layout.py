"""Changes to every rendered page: links to the glossary, and text and tables that fit a phone."""

import re

from bs4 import BeautifulSoup, NavigableString

# Where a page first uses one of these, it links to that entry of docs/glossary.md.
TERMS = {
    "graph-break": r"[Gg]raph breaks?",
    "dynamo": r"Dynamo",
    "aotautograd": r"AOTAutograd",
    "inductor": r"Inductor",
    "aot_eager": r"aot_eager",
    "eager": r"[Ee]ager(?:ly)?",
    "frame": r"frames?",
    "guard": r"guards?",
    "recompile": r"[Rr]ecompiles?",
    "ddpoptimizer": r"DDPOptimizer",
    "dtensor": r"DTensors?",
    "plain-model": r"plain model",
    "recipe-check": r"recipe checks?",
    "script-check": r"script checks?",
}
_NOT_PROSE = "a, pre, summary, svg, h1, h2, h3, h4, .cell-output, .evidence"


def link_terms(soup: BeautifulSoup, glossary_url: str) -> None:
    for anchor, pattern in TERMS.items():
        url, term = f"{glossary_url}#{anchor}", re.compile(rf"(?<![\w.-])(?:{pattern})(?![\w-])")
        for text in soup.find_all(string=term):
            parent = text.parent
            assert parent is not None
            if text.find_parent("a", href=url):
                break
            is_other_code = parent.name == "code" and str(text) != "aot_eager"
            if type(text) is not NavigableString or is_other_code or parent.css.closest(_NOT_PROSE):
                continue
            found = term.search(text)
            assert found is not None
            link = soup.new_tag("a", href=url, attrs={"class": "term"}, string=found[0])
            text.replace_with(str(text)[: found.start()], link, str(text)[found.end() :])
            break


def break_code_at_punctuation(soup: BeautifulSoup) -> None:
    """Let a long piece of inline code wrap after a dot or a bracket, and not inside a name."""
    for code in soup.select(":not(pre) > code"):
        if len(code.text) > 20 and not code.find(True):
            first, *others = re.split(r"(?<=[.(/=,])(?=\w)", code.text)
            code.string = first
            for part in others:
                code.extend([soup.new_tag("wbr"), part])


def label_cells(soup: BeautifulSoup) -> None:
    """Give each cell its column's name, so that a row can stand as a list on a narrow screen."""
    for table in soup.select("table"):
        names = [heading.get_text(" ") for heading in table.select("th")]
        if len(names) < 3:
            continue
        table["data-stacks"] = ""
        for row in table.select("tr"):
            for name, cell in zip(names, row.select("td"), strict=False):
                cell["data-label"] = name
