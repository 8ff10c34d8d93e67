"""The site builds strictly, stands alone, and holds what each page promises."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from urllib.parse import urlsplit

import pytest
import torch
from bs4 import BeautifulSoup
from torch import nn

import browser
from compile_cookbook.check import faults
from compile_cookbook.commands.recipes import all_recipes
from compile_cookbook.core.stacks import STACKS
from snippets import EXAMPLES, snippet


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
    downloads = {(folder / link["href"]).read_bytes() for link in page.select("a[download]")}
    assert downloads == {recipe.path.read_bytes(), (EXAMPLES / f"{recipe.name}.py").read_bytes()}
    answer = page.select_one(".answer")
    assert not answer.find_all_previous(["h2", "details"])
    assert answer.select("svg") or "unsupported" in answer.text
    assert "world_size = " in page.select_one("details.set-up:not([open])").text
    cells = page.select("details.set-up ~ .highlight")
    assert cells and not [c for c in cells if c.text.startswith(("import ", "from "))]
    assert "NBVAL" not in page.text


def test_the_front_page_shows_each_scripts_code_and_offers_the_package(site):
    shown = [block.text for block in read(site / "index.html").select(".orders pre")]
    assert shown == [snippet(stack.recipe) for stack in STACKS]
    (wheel,) = site.glob("*.whl")
    assert "compile_cookbook/examples/ddp.py" in zipfile.ZipFile(wheel).namelist()
    assert read(site / "index.html").select(f'a[href="{wheel.name}"]')


def test_a_reports_pointer_to_troubleshooting_is_a_link(site):
    page = read(site / "notebooks/integrations/your_script/index.html")
    assert page.select('.cookbook-report a[href*="troubleshooting/#ranks-drift-apart"]')


@pytest.mark.slow
def test_a_broken_link_in_a_notebook_fails_the_build(root, tmp_path):
    for folder in ("docs", "examples", "helpers", "notebooks", "results", "tools"):
        shutil.copytree(root / folder, tmp_path / folder, symlinks=True)
    for file in ("mkdocs.yml", "pyproject.toml", "README.md"):
        shutil.copy(root / file, tmp_path)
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


in_a_browser = pytest.mark.skipif(not browser.CHROMIUM, reason="Chromium is not installed")
KEYS = "troubleshooting/#_orig_mod-in-the-keys-of-a-checkpoint"
PASTED = {
    "orig_mod": KEYS,
    "RuntimeError: Error(s) in loading state_dict for GPT:\n\tMissing key(s) in state_dict: "
    '"wte.weight", "h.0.ln_1.bias".\n\tUnexpected key(s) in state_dict: '
    '"_orig_mod.wte.weight", "_orig_mod.h.0.ln_1.bias".': KEYS,
    "Missing key(s) in state_dict": KEYS,
    "AttributeError: 'float' object has no attribute 'meta'": "#float-object-has-no-attribute-meta",
    "aten._foreach_add_.List: got mixed torch.Tensor and DTensor": "#got-mixed-torchtensor-and",
    "Mutating a variable from outside the scope of this HOP": "troubleshooting/#mutating",
}
SEARCH = """
const found = [];
for (const query of input) {
  const page = await visit(`/?q=${encodeURIComponent(query)}`);
  const count = page.querySelector(".md-search-result__meta");
  while (!/\\d|No matching/.test(count.innerText)) await pause();
  await pause();
  found.push([...page.querySelectorAll(".md-search-result__link")]
    .filter((link) => !link.closest("details")).slice(0, 6).map((link) => link.href));
}
return found;
"""


@pytest.mark.slow
@in_a_browser
def test_search_finds_an_error_as_it_is_pasted(site):
    found = browser.evaluate(site, SEARCH, list(PASTED))
    for (query, entry), links in zip(PASTED.items(), found, strict=True):
        assert any(entry in re.sub(r"\?h=[^#]*", "", link) for link in links), (query, links)


CLIPPED = """
const found = [];
for (const url of input) {
  const page = await visit(url);
  for (const details of page.querySelectorAll("article details")) details.open = true;
  for (const box of page.querySelectorAll("html, article table, .orders pre > code")) {
    const over = [box.scrollWidth - box.clientWidth, box.getBoundingClientRect().right - 375];
    if (Math.max(...over) > 1) found.push([url, box.innerText.slice(0, 60)]);
  }
  for (const plot of page.querySelectorAll("article svg[font-size]")) {
    const scale = plot.getBoundingClientRect().width / plot.viewBox.baseVal.width;
    if (scale * plot.getAttribute("font-size") < 10.5) found.push([url, "small labels"]);
  }
}
return found;
"""


@pytest.mark.slow
@in_a_browser
def test_on_a_phone_no_table_is_cut_off_and_plots_can_be_read(site):
    pages = [f"/{path.relative_to(site)}" for path in site.rglob("index.html")]
    assert len(pages) > 30 and browser.evaluate(site, CLIPPED, pages) == []
