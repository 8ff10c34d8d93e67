"""What a page's first screen says about what it ran on, and about what did not run."""

from pathlib import Path

from compile_cookbook.core.formats.results import Note
from labels import label, labels
from provenance import on_several_gpus, ran_on
from published import SWEEPS, Digest, Sweep, load, on_gpus, releases

_DOCS = "../../docs"


def listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _of_page(sweep: Sweep, recipe: str) -> list[Digest]:
    return [result for result in sweep.results if result["recipe"] == recipe]


def _quoted(results: list[Digest]) -> str:
    return listed([f"“{label(result['recipe'], result['name'])}”" for result in results])


def _ran_on(recipe: str, results: list[Digest], on_a_gpu: list[Digest]) -> str:
    ran = [result for result in results if result["verdict"] != "unsupported"]
    over = "as XLA's CPU devices" if recipe == "xla" else f"over [gloo]({_DOCS}/glossary.md#gloo)"
    sentences = [f"{ran_on(Sweep(ran, {}))}, {over}." if ran else "None of it can run on a CPU."]
    if emulated := [result for result in ran if Note.CUDA_EMULATED in result["note_kinds"]]:
        how_many = "one check" if len(emulated) == 1 else f"{len(emulated)} checks"
        sentences.append(f"For {how_many}, [CUDA was emulated]({_DOCS}/gpu.md#emulated-cuda).")
    if on_a_gpu:
        names = len({result["name"] for result in on_a_gpu})
        link = f"[{'One' if names == 1 else names} of its checks]({_DOCS}/gpu.md)"
        gpu = ran_on(Sweep(on_a_gpu, {}))
        sentences.append(
            f"{link} {'also ' if ran else ''}ran on {gpu}, from an earlier version of this page."
        )
    return " ".join(sentences)


def _other_releases(recipe: str, results: list[Digest], directory: Path) -> str:
    own = {result["versions"]["torch"].partition("+")[0] for result in results}
    others = {release: one for release, one in releases(directory).items() if release not in own}
    advised = [
        name for name in labels(recipe) if Sweep(results, {}).find(name=name, recommended=True)
    ]
    sentences = []
    for name in advised:
        found = {release: one.find(recipe=recipe, name=name) for release, one in others.items()}
        verdicts = {release: one["verdict"] for release, one in found.items() if one}
        passing = [release for release, one in verdicts.items() if one == "pass"]
        broken = [
            release for release, one in verdicts.items() if one not in ("pass", "unsupported")
        ]
        is_main = name == advised[0]
        if broken:
            subject = "The recipe" if is_main else f"“{label(recipe, name)}”"
            sentences.append(f"{subject} **fails on {listed(broken)}**.")
        if is_main and passing:
            sentences.append(f"{'It' if broken else 'The recipe'} passes on {listed(passing)}.")
    if not sentences:
        return "This page has not been run on any."
    return " ".join([*sentences, f"[See each release]({_DOCS}/versions.md)."])


def _not_run(results: list[Digest], on_a_gpu: list[Digest]) -> str:
    sentences = []
    if not any(map(on_several_gpus, on_a_gpu)):
        where = "on more than one GPU" if on_a_gpu else "on a GPU"
        sentences.append(f"Nothing on this page has run {where}.")
    elsewhere = {result["name"] for result in on_a_gpu}
    skipped = [one for one in results if one["verdict"] == "unsupported"]
    if never := [one for one in skipped if one["name"] not in elsewhere]:
        sentences.append(f"{_quoted(never)} {'have' if never[1:] else 'has'} not run anywhere.")
    return " ".join(sentences)


def evidence(recipe: str, directory: Path = SWEEPS) -> str:
    """Return a block quote, which reads well in Jupyter, on GitHub and on the site."""
    results = _of_page(load("recipes", "xla", directory=directory), recipe)
    on_a_gpu = _of_page(on_gpus(directory), recipe)
    lines = {
        "Ran on": _ran_on(recipe, results, on_a_gpu),
        "Other torch releases": _other_releases(recipe, results, directory),
        "Not run": _not_run(results, on_a_gpu),
    }
    return "\n>\n".join(f"> **{title}:** {text}" for title, text in lines.items() if text)
