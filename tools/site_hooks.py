"""MkDocs hooks that make each notebook a page, fill in the tables, and offer the wheel."""

import logging
import posixpath
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from bs4 import BeautifulSoup
from hatchling.builders.wheel import WheelBuilder
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from mkdocs.utils import get_relative_url

import page_layout
import tables
from compile_cookbook.report.standing import COLOURS
from notebook_page import NotebookPage, parse

log = logging.getLogger("mkdocs.hooks.notebooks")
_notebooks: dict[str, NotebookPage] = {}


class _NotebookFile(File):
    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for file in [file for file in files if file.src_uri.endswith(".ipynb")]:
        files.remove(file)
        files.append(_NotebookFile(file.src_uri, file.src_dir, file.dest_dir, True))
        download = f"{file.src_uri.removesuffix('.ipynb')}/{file.name}.ipynb"
        files.append(File.generated(config, download, content=file.content_bytes))
    colours = (f".badge.{kind} {{ background: {colour}; }}\n" for kind, colour in COLOURS.items())
    files.append(File.generated(config, "assets/badges.css", content="".join(colours)))
    # A reader who has only the site installs from this wheel.
    with tempfile.TemporaryDirectory() as directory:
        builder = WheelBuilder(str(Path(config.config_file_path).parent))
        (wheel,) = map(Path, builder.build(directory=directory, versions=["standard"]))
        files.append(File.generated(config, wheel.name, content=wheel.read_bytes()))
    config.extra["wheel"] = wheel.name
    return files


def on_page_read_source(page: Page, config: MkDocsConfig) -> str | None:
    if not isinstance(page.file, _NotebookFile):
        return None
    notebook = _notebooks[page.file.src_uri] = NotebookPage(Path(str(page.file.abs_src_path)))
    return notebook.markdown


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    return tables.fill(markdown)


def on_page_content(html: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    soup = parse(html)
    if notebook := _notebooks.get(page.file.src_uri):
        notebook.fill(soup)
        _resolve_links_in_reports(soup, page, files)
    for link in soup.select('a[href$=".py"], a[href$=".ipynb"]'):
        if not urlsplit(str(link["href"])).scheme:
            link["download"] = ""
    if page.file.src_uri != "glossary.md":
        page_layout.link_terms(soup, get_relative_url("glossary/", page.url))
    page_layout.break_code_at_punctuation(soup)
    page_layout.label_cells(soup)
    return str(soup)


def _resolve_links_in_reports(soup: BeautifulSoup, page: Page, files: Files) -> None:
    """A report links to a file under docs/, which is what works in Jupyter."""
    for link in soup.select(".cookbook-report a[href]"):
        url = urlsplit(str(link["href"]))
        path = posixpath.normpath(posixpath.join(posixpath.dirname(page.file.src_uri), url.path))
        if target := files.get_file_from_path(path.removeprefix("docs/")):
            link["href"] = url._replace(path=get_relative_url(target.url, page.url)).geturl()
        else:
            log.warning("%s links to %s, which is not a page", page.file.src_uri, link["href"])
