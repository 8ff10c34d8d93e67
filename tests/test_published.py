"""What the site and the README claim is what results/sweeps/ holds."""

import json
import shutil

import pytest
import torch

import front_table
import published
import tables
from compile_cookbook import Result
from compile_cookbook.commands.sweep.folder import Finished, Folder
from compile_cookbook.core.stacks import STACKS
from compile_cookbook.workloads import MODELS, resolve
from evidence import evidence
from labels import labels
from markup import badge, badge_of
from provenance import on_several_gpus


@pytest.mark.parametrize("stack", STACKS, ids=lambda stack: stack.title)
def test_every_recommendation_has_a_passing_result(stack):
    sweep = published.load("recipes", "xla")
    found = sweep.find(recipe=stack.recipe, name=stack.check)
    assert 'class="badge use"' in badge_of(found) and found["checkpoint_loads"] is True
    for name in stack.others:
        other = sweep.find(recipe=stack.recipe, name=name)
        assert other["verdict"] != "pass" or other["checkpoint_loads"] is not None
        assert name in labels(stack.recipe)


@pytest.mark.parametrize(
    ("recipe", "name", "kind", "words"),
    [
        ("ddp", "compile_then_wrap", "warning", "Its checkpoint does not restore"),
        ("ddp", "wrap_then_compile", "works", "graph breaks"),
        ("ddp", "per_block", "works", "91% of the model"),
        ("tensor_parallel", "parallelized_the_wrapper", "warning", "Nothing is sharded"),
        ("tensor_parallel", "compile_then_parallelize", "use", "no graph break"),
        ("lora", "wrap_then_lora", "warning", "Its checkpoint does not restore"),
        ("lora", "blocks_replaced_plain_keys", "warning", "Its checkpoint does not restore"),
    ],
)
def test_what_another_order_costs_and_how_it_looks(recipe, name, kind, words):
    assert words in published.load("recipes").find(recipe=recipe, name=name)["cost"]
    for sweep in (published.load("recipes"), published.releases()["2.14.1"]):
        assert f'class="badge {kind}"' in badge_of(sweep.find(recipe=recipe, name=name))


def test_the_versions_page_has_words_for_every_row():
    for sweep in published.releases().values():
        assert [r["name"] for r in sweep.results if r["name"] not in labels(r["recipe"])] == []
    assert "class 'torch" not in tables.versions(published.SWEEPS)


def test_a_page_says_on_which_release_its_recipe_fails():
    assert "The recipe **fails on 2.13.0**." in evidence("fsdp_tp")
    assert "The recipe **fails" not in evidence("ddp")
    assert "not run anywhere" in evidence("variable_length")


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        ("accelerate", "fsdp2"),
        ("hf_trainer", "fsdp2"),
        ("lightning", "fsdp_strategy"),
        ("ray_train", "parallel_strategy_fsdp"),
    ],
)
def test_emulated_cuda_is_named_and_is_no_gpu_run(recipe, name, tmp_path):
    found = published.load("recipes").find(recipe=recipe, name=name)
    assert found["held_share"] < 0.55 and "pass, CUDA emulated" in badge_of(found)
    assert "CUDA was emulated" in evidence(recipe)
    shutil.copy(published.SWEEPS / "recipes.json", tmp_path / "gpu.json")
    assert not published.on_gpus(tmp_path).results


def test_the_front_pages_say_what_has_run_on_several_gpus(root):
    has_run = any(map(on_several_gpus, published.on_gpus().results))
    for page in ("README.md", "docs/index.md"):
        assert ("Multi-GPU has never been run" in (root / page).read_text()[:600]) != has_run


def test_a_clone_has_the_current_tables():
    stored = {page.name: page.read_text() for page in tables.pages()}
    assert "<!-- table: orders_in_brief -->" in stored["README.md"]
    assert "<!-- table: speed_by_model -->" in stored["speed.md"]
    stale = [name for name, text in stored.items() if tables.fill(text) != text]
    assert stale == [], "Run tools/tables.py."


def test_all_thirty_accuracy_cells_have_a_verdict_and_an_observed_split():
    results = published.load("accuracy").results
    assert len({(r["model"], r["backend"], r["optimize_ddp"]) for r in results}) == 30
    assert all((r["pieces"] > 1) == r["optimize_ddp"] for r in results if r["verdict"] == "pass")


def rewrite(directory, source, target, change):
    data = json.loads((published.SWEEPS / f"{source}.json").read_text())
    for result in data["results"]:
        change(result)
    (directory / f"{target}.json").write_text(json.dumps(data))


def test_gpu_verdicts_appear_only_when_a_gpu_gave_them(tmp_path):
    shutil.copy(published.SWEEPS / "recipes.json", tmp_path)
    rewrite(tmp_path, "recipes", "gpu", lambda result: None)
    assert "Multi-GPU has not been run" in front_table.orders(tmp_path)
    rewrite(
        tmp_path, "recipes", "gpu", lambda result: result.update(device="cuda", verdict="error")
    )
    table = front_table.orders(tmp_path)
    assert "GPUs: error" in table and "has not been run" not in table
    rewrite(tmp_path, "recipes", "gpu", lambda r: r.update(device="cuda", hardware="1 × a GPU"))
    assert "**Multi-GPU has not been run.**" in front_table.orders(tmp_path)


def test_a_failure_that_is_unique_to_the_split_is_marked_and_stays_text(tmp_path):
    def change(result):
        fails = (result["model"], result["backend"]) == ("t5", "inductor") and result[
            "optimize_ddp"
        ]
        result.update(verdict="mismatch" if fails else "pass", reason="<script>|")

    rewrite(tmp_path, "accuracy", "accuracy", change)
    page = tables.accuracy(tmp_path)
    assert page.count("**only with DDPOptimizer**") == 1
    assert "| inductor, on | 5 | 0 | 1 | 0 | 1 |" in page and "<script>" not in page


def test_a_verdict_that_changes_between_releases_is_highlighted(tmp_path):
    def change(result):
        result["verdict"] = "timeout" if result["name"] == "replicate_tp" else result["verdict"]

    rewrite(tmp_path, "recipes", "torch-2.9.0", lambda result: None)
    rewrite(tmp_path, "recipes", "torch-2.10.0", change)
    page = tables.versions(tmp_path)
    assert page.count("<mark>") == 1
    assert f"{badge('use', 'pass')} | <mark>{badge('fails', 'timeout')}" in page
    assert front_table.orders(tmp_path).count("fails on torch 2.10.0") == 1


def test_a_check_that_a_release_did_not_run_is_no_change(tmp_path):
    rewrite(tmp_path, "recipes", "torch-2.9.0", lambda result: None)
    data = json.loads((tmp_path / "torch-2.9.0.json").read_text())
    data["results"].pop()
    (tmp_path / "torch-2.10.0.json").write_text(json.dumps(data))
    page = tables.versions(tmp_path)
    assert "<mark>" not in page and "(run only on 2.9.0)" in page


def test_a_sweep_folder_is_published(tmp_path, root):
    path = shutil.copy(root / "tests/data/schema1.json", tmp_path)
    Folder(tmp_path).store_listing([Finished("ddp", "ddp", {}, 0, files=["schema1.json"])])
    published.store("recipes", tmp_path, tmp_path / "sweeps")
    (stored,) = published.load("recipes", directory=tmp_path / "sweeps").results
    assert stored["reason"] == Result.load(path).reason


@pytest.mark.slow
def test_at_full_size_the_real_models_have_their_published_sizes():
    millions = {}
    for name in MODELS:
        with torch.device("meta"):
            model = resolve(name, "cuda").model()
        millions[name] = round(sum(p.numel() for p in model.parameters()) / 1e6)
    expected = {
        "bert": 110,
        "t5": 61,
        "t5_large": 738,
        "gpt2_large": 774,
        "vit": 22,
        "resnet50": 26,
    }
    assert millions == expected


def test_the_order_for_activation_checkpointing_is_a_recommended_check_on_a_llama_too():
    for name in ("checkpoint_compile_shard", "llama_checkpoint_compile_shard"):
        found = published.load("recipes").find(recipe="fsdp2", name=name)
        assert [found[key] for key in ("recommended", "verdict", "backend")] == [
            True,
            "pass",
            "inductor",
        ]
