"""Arranging a rendered page for a reader: the answer first, and tables that fit a phone."""

import copy

from bs4 import BeautifulSoup, Tag

SET_UP = "install-and-parameters"  # The heading of the section that is folded away.


def _parse(html: str) -> Tag:
    return BeautifulSoup(html, "html.parser").select("*")[0]


def fold_set_up(soup: BeautifulSoup) -> None:
    """Put the first section, and the imports that later cells begin with, in one disclosure."""
    heading = soup.select(f"h2#{SET_UP}")[0]
    fold = _parse(
        f'<details class="set-up" id="{SET_UP}"><summary>Install, parameters and imports</summary>'
        f"</details>"
    )
    for element in list(heading.find_next_siblings()):
        if element.name == "h2":
            break
        fold.append(element.extract())
    fold.extend([imports.extract() for imports in soup.select(".imports")])
    heading.replace_with(fold)


def lead_with_the_figure(soup: BeautifulSoup) -> None:
    """Repeat the page's main result at its top: its timing if it has one, or its first check."""
    timing = soup.select_one('.cookbook-report:has(svg[aria-label="Box plots of speed"])')
    report = timing or soup.select(".cookbook-report")[0]
    if timing:  # The set-up, the link, the plot and its table.
        parts = [report.select("div")[0], *report.select("details:first-of-type > *")[:4]]
    else:  # The verdict, its reason and the plot.
        parts = [*report.select("div")[:2], *report.select("svg")[:1]]
    figure = _parse('<div class="cell-output answer" data-search-exclude=""></div>')
    for part in map(copy.copy, parts):
        part.name = "div" if part.name == "summary" else part.name
        figure.append(part)
    for cell in figure.select("tr > :nth-child(n + 3)"):  # The speeds are enough here.
        cell.decompose()
    if timing:
        soup.select("h1 + p")[0].insert_after(figure)
    else:
        soup.select("details.set-up")[0].insert_before(figure)


def label_cells(soup: BeautifulSoup) -> None:
    """Give each cell its column's name, so that a row can stand as a list on a narrow screen."""
    for table in soup.select("table:not(.orders)"):
        names = [heading.get_text(" ") for heading in table.select("th")]
        if len(names) < 3:
            continue
        table["data-stacks"] = ""
        for row in table.select("tr"):
            for name, cell in zip(names, row.select("td"), strict=False):
                cell["data-label"] = name
