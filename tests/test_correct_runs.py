"""Correct runs that are easy to accuse, and runs that prove too little to pass."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from compile_cookbook import CheckFailed, Cookbook
from training import Net, check, compile_then_wrap, tiny, train


class CastsToFloat(nn.Module):
    def forward(self, x):
        return x.float() + torch.zeros(32) + x.to(torch.float32).tanh()


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0.0] * 31 + [-torch.inf]))
        self.gain = nn.Parameter(torch.tensor(2.0))
        self.frozen = nn.Parameter(torch.ones(32), requires_grad=False)

    def forward(self, x):
        return (x * self.gain * self.frozen + self.mask).softmax(-1)


@pytest.mark.parametrize(
    "middle",
    [
        partial(nn.BatchNorm1d, 32),
        CastsToFloat,
        Masked,
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)),
    ],
    ids=["zero gradient before BatchNorm", "casts", "mask, scalar and frozen", "state in buffers"],
)
@pytest.mark.slow
def test_awkward_layers_pass(middle):
    result = check(settings={"model": tiny(partial(Net, middle))})
    assert result.verdict == "pass", repr(result)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.slow
def test_other_world_sizes(world_size):
    result = check(settings={"world_size": world_size})
    assert (result.verdict, result.compiled_graphs) == ("pass", [1] * world_size)
    assert result.ranks[0].group_size == world_size


def test_dropout_is_compared_with_the_control_and_says_so():
    result = check(settings={"model": tiny(partial(Net, partial(nn.Dropout, 0.5)))})
    assert result.verdict == "pass", repr(result)
    assert "the run without compile" in result.reason
    assert "fallback_random" in result.notes[0]


class OnAKink(nn.Module):
    """One activation is a rounding error above zero, and compile rounds it below."""

    def __init__(self, weight):
        super().__init__()
        self.weights = torch.tensor([weight] + [1.0] * 31)
        self.level = nn.Parameter(torch.ones(32))
        self.register_buffer("offset", torch.tensor([1 - 2**-24] + [0.5] * 31))

    def forward(self, x):
        level = self.level * (1 - 2**-23) if torch.compiler.is_compiling() else self.level
        return x + self.weights * torch.relu(level - self.offset)


@pytest.mark.parametrize(("weight", "verdict"), [(0.01, "pass"), (1.0, "inconclusive")])
def test_rounding_across_a_relu_kink_is_not_a_mismatch(weight, verdict):
    """With its full weight, that one activation takes the allowance past its cap."""
    result = check(settings={"model": tiny(partial(Net, partial(OnAKink, weight))), "steps": 1})
    assert result.verdict == verdict, repr(result)
    assert "At step 1 the tolerance is wider" in result.notes[0]


@pytest.mark.slow
def test_float32_flags_are_recorded_and_calibrated_with():
    def medium(job):
        torch.set_float32_matmul_precision("medium")
        train(job)

    result = check(medium, settings={"model": "small", "steps": 2})
    assert result.float32_flags["mkldnn.matmul"] == "bf16"
    assert result.verdict == "pass", repr(result)


def test_the_built_in_transformer_learns_and_is_split():
    result = check(settings={"model": "small", "steps": 5})
    assert result.verdict == "pass", repr(result)
    losses = result.ranks[0].losses
    assert losses[-1] < losses[0] / 2
    assert result.compiled_graphs == [2, 2]


def test_recording_nothing_is_not_a_pass():
    result = check(lambda job: None)
    assert result.verdict == "inconclusive"
    assert "recorded 0 of 4 steps" in result.reason


def test_stopping_early_is_not_a_pass():
    def short(job):
        job.steps = 2
        train(job)

    assert "recorded 2 of 4 steps" in check(short).reason


def test_a_loss_with_no_gradient_is_not_a_pass():
    result = check(settings={"model": replace(tiny(), loss=lambda out, _: out.sum() * 0)})
    assert result.verdict == "inconclusive"
    assert "zero" in result.reason


def test_a_model_that_rounding_swamps_is_inconclusive():
    class Cancelling(nn.Module):
        def forward(self, x):
            return (x + 1e7) - 1e7

    result = check(settings={"model": tiny(partial(Net, Cancelling))})
    assert result.verdict == "inconclusive", repr(result)
    assert "swamped by rounding" in result.reason


def test_a_workload_that_is_nan_in_one_process_too_is_inconclusive():
    result = check(settings={"model": replace(tiny(), loss=lambda out, _: out.log().mean())})
    assert result.verdict == "inconclusive", repr(result)


def test_a_control_that_runs_compiled_code_is_no_control():
    def stubborn(model, job):
        frames = torch._dynamo.eval_frame  # set_stance itself cannot do this.
        frames._set_stance(frames.DynamoStance())
        return compile_then_wrap(model, job)

    result = check(prepare=stubborn, settings={"model": tiny(partial(Net, nn.Dropout))})
    assert result.verdict == "inconclusive"
    assert "cannot serve as the baseline" in result.reason


def test_a_recommended_recipe_that_fails_raises_after_saving(tmp_path):
    def uncompiled(job):
        train(job, prepare=lambda model, job: nn.parallel.DistributedDataParallel(model))
        print("a line of log", dist.is_initialized())

    book = Cookbook("page", backend="eager", model=tiny(), device="cpu", results_dir=tmp_path)
    with pytest.raises(CheckFailed, match="plain: not_compiled"):
        book.check("plain", uncompiled)
    assert (tmp_path / "page.plain.json").exists()
    assert "a line of log" in (tmp_path / "logs/page.plain.subject-rank1.log").read_text()


def test_parameters_without_effect_are_reported():
    book = Cookbook(mode="reduce-overhead", precision="bf16", model=tiny(), device="cpu", steps=1)
    notes = " ".join(book.check("x", train, recommended=False, precision="fp32").notes)
    assert "mode=reduce-overhead has no effect" in notes
    assert "precision=bf16 has no effect" in notes


class Draws(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.source, self.own = source, random.Random(0)

    def forward(self, x):
        if self.source == "numpy":
            return x * torch.from_numpy(np.random.rand(32)).to(x.dtype)
        return x * (1 + (random if self.source == "python" else self.own).random())


@pytest.mark.parametrize(
    ("source", "verdict"), [("python", "pass"), ("own", "pass"), ("numpy", "inconclusive")]
)
def test_a_model_that_draws_from_another_generator(source, verdict):
    """Dynamo turns NumPy's draws into torch's, so those are other numbers."""
    result = check(settings={"model": tiny(partial(Net, partial(Draws, source))), "steps": 2})
    assert result.verdict == verdict, repr(result)
    assert "draws random numbers" in result.notes[0]
