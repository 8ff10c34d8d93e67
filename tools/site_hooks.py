"""MkDocs hooks that make a notebook read like any other page.

mkdocs-jupyter wraps each notebook in 600 kB of JupyterLab's styles and scripts, with a palette and
copy buttons of its own. These hooks keep only the prose, code and outputs, in the markup that the
theme already styles. They also resolve links between files, which work in Jupyter as written,
fill in the tables that come from results/, and add the package's wheel for download.
"""

import ast
import json
import logging
import posixpath
import tempfile
from html import escape
from itertools import takewhile
from pathlib import Path
from urllib.parse import urlsplit

from bs4 import BeautifulSoup, Tag
from hatchling.builders.wheel import WheelBuilder
from markdown.extensions.toc import nest_toc_tokens, slugify, unique
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from mkdocs.structure.toc import TableOfContents, get_toc
from mkdocs.utils import get_relative_url
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

import page_layout
import tables

log = logging.getLogger("mkdocs.hooks.notebooks")

_PARTS = ".jp-MarkdownOutput, .highlight-ipynb, .jp-OutputArea-output"
_anchor_links: list[tuple[Page, str, Page, str]] = []


def _code(source: str, kind: str = "") -> str:
    language = "diff" if source.startswith(("-", "+")) else "python"
    coloured = highlight(source, get_lexer_by_name(language), HtmlFormatter(nowrap=True))
    return f'<div class="highlight {kind}"><pre><code>{coloured}</code></pre></div>'


def _cell(source: str) -> str:
    """A code cell, with the imports that it begins with in a block of their own."""
    body = [] if source.startswith("%%") or "Cookbook." in source else ast.parse(source).body
    imports = list(takewhile(lambda node: isinstance(node, ast.Import | ast.ImportFrom), body))
    lines, end = source.splitlines(keepends=True), imports[-1].end_lineno if imports else 0
    blocks = {"imports": "".join(lines[:end]), "": "".join(lines[end:])}
    return "".join(_code(code, kind) for kind, code in blocks.items() if code.strip())


def _part(part: Tag) -> str:
    classes = part.get_attribute_list("class")
    if "highlight-ipynb" in classes:
        return _cell(part.get_text())
    if "jp-OutputArea-output" in classes:
        for plot in part.select("svg"):
            plot["data-search-exclude"] = ""
        return f'<div class="cell-output">{part.decode_contents()}</div>'
    for block in part.select("div.highlight"):
        block.replace_with(BeautifulSoup(_code(block.get_text()), "html.parser"))
    return part.decode_contents()


def _table_of_contents(soup: BeautifulSoup) -> TableOfContents:
    """Give headings the anchors that Markdown pages have. The plugin drops `code` from titles."""
    tokens: list[dict[str, object]] = []
    taken: set[str] = set()
    for heading in soup.select("h1, h2, h3"):
        link = heading.select("a.anchor-link")[0].extract()
        title = heading.get_text()
        heading["id"] = anchor = unique(slugify(title, "-"), taken)
        link["class"], link["href"] = "headerlink", f"#{anchor}"
        heading.append(link)
        tokens.append({"level": int(heading.name[1]), "id": anchor, "name": escape(title)})
    return get_toc(nest_toc_tokens(tokens))


def _resolve_links(soup: BeautifulSoup, page: Page, files: Files) -> None:
    for link in soup.select("a[href]"):
        href = str(link["href"])
        url = urlsplit(href)
        if url.scheme:
            continue
        path = posixpath.join(posixpath.dirname(page.file.src_uri), url.path)
        path = posixpath.normpath(path).removeprefix("docs/") if url.path else page.file.src_uri
        target = files.get_file_from_path(path)
        if target and path.startswith("examples/"):
            link["href"], link["download"] = get_relative_url(target.url, page.url), ""
            continue
        if target is None or target.page is None:
            log.warning("%s links to %s, which is not a page", page.file.src_uri, href)
            continue
        link["href"] = url._replace(path=get_relative_url(target.url, page.url)).geturl()
        if url.fragment:
            _anchor_links.append((page, href, target.page, url.fragment))


def _provenance(page: Page) -> str:
    """Where the stored outputs came from, as the notebook's own set-up cell printed it."""
    notebook = Path(str(page.file.abs_src_path))
    cells = json.loads(notebook.read_bytes())["cells"]
    outputs = (cell.get("outputs") for cell in cells if "Cookbook." in "".join(cell["source"]))
    lines = "".join(next(outputs)[-1]["data"]["text/plain"]).splitlines()
    return (
        f'<p class="provenance">The outputs on this page: {escape("; ".join(lines))}. '
        f'<a href="{escape(notebook.name)}" download>Download the notebook</a></p>'
    )


def on_pre_build(config: MkDocsConfig) -> None:
    _anchor_links.clear()


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """A reader who has only the site installs from this wheel."""
    with tempfile.TemporaryDirectory() as directory:
        builder = WheelBuilder(str(Path(config.config_file_path).parent))
        (wheel,) = map(Path, builder.build(directory=directory, versions=["standard"]))
        files.append(File.generated(config, wheel.name, content=wheel.read_bytes()))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    return markdown if page.file.src_uri.endswith(".ipynb") else tables.fill(markdown)


def on_page_content(html: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    is_notebook = page.file.src_uri.endswith(".ipynb")
    soup = _notebook(html, page, files) if is_notebook else BeautifulSoup(html, "html.parser")
    page_layout.label_cells(soup)
    return str(soup)


def _notebook(html: str, page: Page, files: Files) -> BeautifulSoup:
    parts = BeautifulSoup(html, "html.parser").select(_PARTS)
    soup = BeautifulSoup("\n".join(map(_part, parts)), "html.parser")
    page.toc = _table_of_contents(soup)
    _resolve_links(soup, page, files)
    page_layout.fold_set_up(soup)
    page_layout.lead_with_the_figure(soup)
    soup.select("details.set-up")[0].insert_before(BeautifulSoup(_provenance(page), "html.parser"))
    page.present_anchor_ids = {str(element["id"]) for element in soup.select("[id]")}
    return soup


def on_post_build(config: MkDocsConfig) -> None:
    for page, href, target, anchor in _anchor_links:
        if anchor not in (target.present_anchor_ids or ()):
            log.warning("%s links to %s, which has no such heading", page.file.src_uri, href)
