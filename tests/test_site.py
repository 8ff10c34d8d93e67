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
import front_table
from compile_cookbook.check import faults
from compile_cookbook.commands.recipes import all_recipes
from compile_cookbook.core.stacks import STACKS
from labels import labels
from page_layout import TERMS
from snippets import example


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
    article = page.select_one("article")
    downloads = {(folder / link["href"]).read_bytes() for link in article.select("a[download]")}
    wanted = {recipe.path.read_bytes(), example(recipe.name).read_bytes()}
    assert wanted <= downloads
    evidence, summary = article.select_one(".evidence"), article.select_one(".cookbook-summary")
    assert "Ran on" in evidence.text and not evidence.find_previous("h2")
    assert not summary.find_parent("details") and summary.find_next("h2")["id"] == "why"
    for link in summary.select("a"):
        assert article.select(f'details.run [id="{link["href"][1:]}"]'), link
    assert len(summary.select("a")) == len(labels(recipe.name))
    pictures = article.select(".cookbook-pictures")
    assert not pictures or not pictures[0].find_previous("h2")
    checks = article.select(".cookbook-report:has(.cookbook-checklist)")
    assert checks and all(card.find_parent("details", open=False) for card in checks)
    assert all(trap.select_one(".highlight :is(.gi, .gd)") for trap in article.select(".trap"))
    assert "world_size = " in article.select_one("details.set-up:not([open])").text
    assert f"run {recipe.name}" in article.text or "scripts/xla run" in article.text


def test_the_front_page_shows_each_stacks_code(site):
    page = read(site / "index.html")
    shown = [block.text.strip() for block in page.select(".stack pre")]
    assert shown == [front_table.code(stack).strip() for stack in STACKS]
    assert len(page.select(".picker a")) == len(STACKS)
    for first in (".evidence", ".cookbook-pictures svg"):
        assert not page.select_one(first).find_previous("h2")


def test_every_page_offers_the_package(site):
    (wheel,) = site.glob("*.whl")
    assert "compile_cookbook/examples/train_ddp.py" in zipfile.ZipFile(wheel).namelist()
    for path in site.rglob("index.html"):
        assert (path.parent / read(path).select_one("#wheel")["href"]).samefile(wheel)


def test_a_term_links_to_the_glossary_where_a_page_first_uses_it(site):
    assert all(read(site / "glossary/index.html").find(id=anchor) for anchor in TERMS)
    links = read(site / "notebooks/ddp/ddp/index.html").select('a.term[href$="#dynamo"]')
    assert [link.text for link in links] == ["Dynamo"]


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
    assert "gone.md', but the target" in done.stderr
    assert "does not contain an anchor '#gone'" in done.stderr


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
    "not_compiled": "results/#not_compiled",
    "loss differs from eager": "troubleshooting/#the-loss-differs-from-eager",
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


PASTE = """
const page = await visit("/?q=x");
const count = page.querySelector(".md-search-result__meta");
while (!/\\d|No matching/.test(count.innerText)) await pause();
const field = page.querySelector(".md-search__input");
field.value = input;
field.dispatchEvent(new Event("input"));  // A paste by mouse sends this, and no key.
for (let tries = 0; tries < 200; tries++) {
  if (page.querySelector(".md-search-result__link[href*=orig_mod]")) return true;
  await pause();
}
return false;
"""


@pytest.mark.slow
@in_a_browser
def test_search_starts_on_a_paste_with_no_key(site):
    assert browser.evaluate(site, PASTE, "orig_mod") is True


SIDEWAYS = """
frame.style.width = "1280px";
const found = [];
for (const url of input) {
  const page = await visit(url);
  for (const details of page.querySelectorAll("article details")) details.open = true;
  for (const box of page.querySelectorAll("html, article .highlight pre > code")) {
    if (box.scrollWidth - box.clientWidth > 1) found.push([url, box.innerText.slice(0, 60)]);
  }
}
return found;
"""


@pytest.mark.slow
@in_a_browser
def test_on_a_laptop_no_code_scrolls_sideways(site):
    pages = [f"/{path.relative_to(site)}" for path in site.rglob("index.html")]
    assert browser.evaluate(site, SIDEWAYS, pages) == []


CLIPPED = """
const found = [];
for (const url of input) {
  const page = await visit(url);
  for (const details of page.querySelectorAll("article details")) details.open = true;
  for (const box of page.querySelectorAll("html, article table")) {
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
