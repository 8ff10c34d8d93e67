"""The site builds strictly, stands alone, and holds what each page promises."""

import json
import re
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
import torch
from bs4 import BeautifulSoup
from torch import nn

from compile_cookbook.commands.recipes import all_recipes
from compile_cookbook.diagnose import faults


def build(directory, out):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", out]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def site(root, tmp_path_factory):
    out = tmp_path_factory.mktemp("site")
    done = build(root, out)
    assert done.returncode == 0, done.stderr
    return out


def read(path):
    return BeautifulSoup(path.read_text(), "html.parser")


def test_pages_load_nothing_from_outside_and_every_local_link_exists(site):
    for path in site.rglob("index.html"):
        page = read(path)
        loaded = [tag["src"] for tag in page.select("[src]")]
        loaded += [tag["href"] for tag in page.select("link[href]")]
        assert not [url for url in loaded if urlsplit(url).netloc], path
        assert not [tag for tag in page.select("script") if "https://" in tag.text], path
        for url in map(urlsplit, [*loaded, *(link["href"] for link in page.select("a[href]"))]):
            assert url.scheme or (path.parent / url.path).exists(), (path, url)


@pytest.mark.parametrize("recipe", all_recipes().values(), ids=all_recipes())
def test_a_recipe_page(recipe, site):
    folder = site / "notebooks" / recipe.path.parent.name / recipe.name
    page = read(folder / "index.html")
    where = "XLA CPU devices" if recipe.name == "xla" else "on cpu over gloo"
    assert where in page.select_one(".provenance").text
    assert "torch 2." in page.select_one(".provenance").text
    download = folder / page.select_one("a[download]")["href"]
    assert download.read_bytes() == recipe.path.read_bytes()
    assert page.select(".cookbook-report svg") and page.select(".highlight pre code")
    assert "NBVAL" not in page.text


def test_search_finds_the_section_of_a_symptom(site):
    entries = json.loads((site / "search/search_index.json").read_text())["docs"]
    found = [entry["location"] for entry in entries if "First bucket should be" in entry["text"]]
    assert "notebooks/ddp/ddp_optimizer/#a-cap-below-1-mib" in found


@pytest.mark.slow
def test_a_broken_link_in_a_notebook_fails_the_build(root, tmp_path):
    for folder in ("docs", "notebooks", "results", "tools"):
        shutil.copytree(root / folder, tmp_path / folder, symlinks=True)
    shutil.copy(root / "mkdocs.yml", tmp_path)
    notebook = tmp_path / "notebooks/ddp/ddp.ipynb"
    text = notebook.read_text().replace("parity.md", "gone.md").replace("#parameters", "#gone")
    notebook.write_text(text)
    done = build(tmp_path, tmp_path / "site")
    assert done.returncode != 0
    assert "gone.md, which is not a page" in done.stderr
    assert "#gone, which has no such heading" in done.stderr


def test_every_known_fault_has_its_troubleshooting_entry(site):
    known = [*faults.BY_MESSAGE.values(), *vars(faults).values()]
    entries = {fault.entry for fault in known if isinstance(fault, faults.Fault)}
    headings = {tag["id"] for tag in read(site / "troubleshooting/index.html").select("h3[id]")}
    assert len(entries) > 20 and entries - headings == set()


def stored_errors(path):
    for cell in json.loads(path.read_bytes())["cells"]:
        for data in (output.get("data", {}) for output in cell.get("outputs", [])):
            report = BeautifulSoup("".join(data.get("text/html", "")), "html.parser")
            if story := report.select_one("pre"):
                summary = "".join(data["text/plain"]).splitlines()[1].partition("raised ")[2]
                yield f"{summary} {story.text}"


def test_each_known_message_is_one_that_a_real_run_gave(root):
    texts = [text for recipe in all_recipes().values() for text in stored_errors(recipe.path)]
    texts.append((root / "results/reproductions.json").read_text())
    with pytest.raises(RuntimeError) as raised:
        nn.Linear(1, 1).load_state_dict({"_orig_mod.bias": torch.zeros(1)})
    texts = [" ".join(text.split()) for text in [*texts, str(raised.value)]]
    assert [p for p in faults.BY_MESSAGE if not any(re.search(p, text) for text in texts)] == []
