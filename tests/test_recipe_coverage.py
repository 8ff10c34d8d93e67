"""A recipe's check covers the same compiled code as a script's."""

import pytest
import torch
from torch import nn

import training
from training import Net, check, tiny

pytestmark = pytest.mark.slow


class Gated(nn.Module):
    fault = False

    def __init__(self):
        super().__init__()
        self.inner, self.gate = nn.Linear(32, 32), nn.Parameter(torch.zeros(32))

    def forward(self, x):
        weight = self.inner.weight
        if self.fault and torch.compiler.is_compiling():
            weight = 2 * weight.detach() - weight
        return x + self.gate * nn.functional.linear(x, weight, self.inner.bias)


class WrongGated(Gated):
    fault = True


class WrongInEval(nn.Module):
    def forward(self, x):
        return -x if torch.compiler.is_compiling() and not self.training else x


class EightTimes(Net):
    def forward(self, x):
        y = super().forward(x)
        return y.detach() + 8 * (y - y.detach()) if torch.compiler.is_compiling() else y


def in_place(model, job):
    model.compile(backend=job.backend)
    return training.DDP(model)


def validate(model, job, step):
    with torch.no_grad():
        model.eval()(torch.ones(2, 16))
    model.train()


def clip(model, job, step):
    nn.utils.clip_grad_norm_(model.parameters(), job.clip_norm)


@pytest.mark.parametrize(("middle", "verdict"), [(Gated, "pass"), (WrongGated, "mismatch")])
def test_gradients_behind_a_zero_gate_are_tested(middle, verdict):
    workload = tiny(lambda: Net(middle), optimizer=lambda p: torch.optim.SGD(p, lr=1e-9))
    result = check(settings={"model": workload})
    assert (result.verdict, result.warnings) == (verdict, []), repr(result)
    assert "nudged" in result.note_kinds


@pytest.mark.parametrize(("middle", "verdict"), [(nn.GELU, "pass"), (WrongInEval, "mismatch")])
def test_a_validation_pass_is_compared(middle, verdict):
    settings = {"model": tiny(lambda: Net(middle))}
    result = check(prepare=in_place, after_step=validate, settings=settings)
    assert result.verdict == verdict and "Net in eval mode" in repr(result), repr(result)


@pytest.mark.parametrize(("model", "verdict"), [(Net, "pass"), (EightTimes, "mismatch")])
def test_clipping_does_not_hide_a_factor(model, verdict):
    result = check(before_step=clip, settings={"model": tiny(model), "clip_norm": 1e-3})
    assert result.verdict == verdict, repr(result)
    assert verdict == "pass" or "before any clipping" in result.reason
