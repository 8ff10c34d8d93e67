"""A reader's own model: how it is called, and how its parts are found."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from compile_cookbook import Cookbook, UsageError, Workload
from compile_cookbook.core.settings import Settings
from compile_cookbook.recipe.workload_trial import try_workload
from compile_cookbook.workloads import resolve
from compile_cookbook.workloads.layers import find_layers
from compile_cookbook.workloads.plan import Loop, Plan
from pages import first_check


class TakesTwo(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, sample, shift):
        return self.layer(sample + shift)


class AllOptional(TakesTwo):
    def forward(self, sample=None, shift=None, **others):
        return self.layer(sample + shift)


class TakesTheDict(TakesTwo):
    def forward(self, sample, shift=None):  # The names are those of the dict's keys.
        return self.layer(sample["sample"] + sample["shift"])


class TakesTheTuple(TakesTwo):
    def forward(self, pair, scale=1.0):
        sample, shift = pair
        return self.layer(sample + shift) * scale


def by_name(index, size):
    return {"sample": torch.randn(size, 4), "shift": torch.randn(size, 4)}, torch.randn(size, 4)


def by_position(index, size):
    return (torch.randn(size, 4), torch.randn(size, 4)), torch.randn(size, 4)


def keyword_workload():
    return Workload(TakesTwo, by_name, F.mse_loss)


def trial(model, batch, directory):
    workload = Workload(model, batch, F.mse_loss)
    return try_workload(Plan(Settings(device="cpu"), workload, directory, Loop()))


@pytest.mark.parametrize(
    ("model", "batch", "unpacks"),
    [
        (TakesTwo, by_name, True),
        (TakesTwo, by_position, True),
        (AllOptional, by_name, True),
        (TakesTheDict, by_name, False),
        (TakesTheTuple, by_position, False),
    ],
)
def test_inputs_are_unpacked_unless_the_model_takes_them_whole(model, batch, unpacks, tmp_path):
    assert trial(model, batch, tmp_path).interface.unpacks_inputs is unpacks


def test_a_misspelt_input_is_named(tmp_path):
    def batch(index, size):
        return {"sample": torch.ones(size, 4), "shfit": torch.ones(size, 4)}, torch.ones(size, 4)

    with pytest.raises(TypeError, match=r"do not fit the model's forward.*(shift|shfit)"):
        trial(TakesTwo, batch, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["ddp", "real_models"])
def test_a_small_model_with_named_inputs_passes_on_a_page(page, tmp_path):
    result = first_check(page, tmp_path, model="test_own_workload:keyword_workload")
    assert (result.verdict, result.warnings) == ("pass", [])


@pytest.mark.parametrize("name", ["small", "llama"])
def test_the_structure_gives_every_part_but_attention(name):
    workload = resolve(name)
    named, inferred = (find_layers(workload.model(), one) for one in (workload.layers, {}))
    for role in ("blocks", "mlp", "before_blocks", "after_blocks"):
        assert inferred[role] == named[role] != []
    for role in ("colwise", "rowwise"):
        assert sorted(inferred[role]) == sorted(one for one in named[role] if ".mlp." in one)
    assert inferred["attention"] == []


@pytest.mark.parametrize(
    "block",
    [
        {"qkv": nn.Linear(8, 24), "out": nn.Linear(8, 8)},
        {"query": nn.Linear(8, 8), "key": nn.Linear(8, 8), "value": nn.Linear(8, 8)},
        {"up": nn.Linear(8, 16), "norm": nn.LayerNorm(16), "down": nn.Linear(16, 8)},
    ],
    ids=["fused attention", "attention with no output layer", "a norm between the layers"],
)
def test_what_tensor_parallelism_would_break_is_not_taken_for_an_mlp(block):
    model = nn.ModuleDict({"h": nn.ModuleList([nn.ModuleDict(block), nn.Linear(8, 8)])})
    assert find_layers(model, {})["colwise"] == []


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ({"block": "blocks"}, "Did you mean blocks"),
        ({"mlp": 3}, "a name or a list of names"),
        ({"colwise": "blocks.*.mlp.upp"}, "names no module"),
        ({"blocks": "head"}, "one list of blocks"),
        (["blocks"], "must be a dict"),
    ],
)
def test_a_mistake_in_the_names_is_refused(layers, words):
    small = resolve("small")
    with pytest.raises(UsageError, match=words):
        find_layers(
            small.model(), Workload(small.model, small.batch, small.loss, layers=layers).layers
        )


@pytest.mark.slow
def test_a_model_that_a_page_cannot_divide_is_unsupported():
    book = Cookbook(device="cpu", model=keyword_workload(), steps=1)
    result = book.check("divide", lambda job: job.layer_names("colwise"), recommended=False)
    assert result.verdict == "unsupported" and 'layers={"colwise"' in result.reason


def test_a_check_whose_own_model_does_not_fit_the_mesh_lets_the_page_go_on():
    book = Cookbook(device="cpu", model=keyword_workload(), world_size=3, tp_size=3)
    result = book.check("pinned", lambda job: None, model="small")
    assert result.verdict == "unsupported" and "4 attention heads" in result.reason
