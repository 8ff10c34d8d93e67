"""Each fault is planted in a real two-rank run, and must get its verdict and its culprit."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from training import Net, check, compile_then_wrap, culprit, tiny, train


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_all_reduce(precision):
    result = check(
        prepare=lambda model, job: torch.compile(model, backend=job.backend),
        settings={"precision": precision},
    )
    assert culprit(result) == (1, 0, "gradient", "first.weight")
    assert result.without_compile_too is True
    assert "replicas differ" in result.reason


def test_sum_for_mean():
    def summing(model, job):
        def hook(state, bucket):
            work = dist.all_reduce(bucket.buffer(), async_op=True)
            return work.get_future().then(lambda future: future.value()[0])

        model = compile_then_wrap(model, job)
        model.register_comm_hook(None, hook)
        return model

    result = check(prepare=summing)
    assert culprit(result) == (1, 0, "gradient", "first.weight")
    assert "is 2 times" in result.reason
    assert "replicas differ" not in result.reason


def test_a_gradient_that_the_loop_changes_is_recorded_as_it_is():
    def tamper(model, job, step):
        if (job.rank, step) == (1, 2):
            model.second.weight.grad.mul_(1.001)

    assert culprit(check(before_step=tamper)) == (2, 1, "gradient", "second.weight")


def test_the_control_is_run_only_when_the_verdict_needs_it():
    assert "control-rank0" not in check().logs
    assert "control-rank0" in check(skip_step=2).logs


@pytest.mark.parametrize("step", [2, 4])
def test_a_skipped_optimizer_step(step):
    assert culprit(check(skip_step=step)) == (step, 0, "update", "first.weight")


def test_the_same_batch_on_every_rank():
    def shared_data(job):
        batches = job.batches

        def from_rank_0():
            for batch in batches():
                for tensor in batch:
                    dist.broadcast(tensor, 0)
                yield batch

        job.batches = from_rank_0
        train(job)

    result = check(shared_data)
    assert culprit(result) == (1, 1, "loss", "loss")
    assert "same batch" in result.reason


def test_a_parameter_missing_from_the_record():
    def unregister(model, job, step):
        if step == 1:
            bias = model.last.bias
            del model.last.bias
            model.last.__dict__["bias"] = bias  # Still trained, but no longer a parameter.

    result = check(after_step=unregister)
    assert culprit(result) == (1, 0, "gradient", "last.bias")
    assert "missing from the record" in result.reason


def test_compile_left_out():
    result = check(prepare=lambda model, job: DDP(model))
    assert (result.verdict, result.compiled_graphs) == ("not_compiled", [0, 0])


@pytest.mark.slow
def test_compile_disabled_from_the_environment(monkeypatch):
    assert check().verdict == "pass"
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # torch reads this at import.
    result = check()
    assert (result.verdict, result.compiled_graphs) == ("not_compiled", [0, 0])
    assert "OptimizedModule" in result.ranks[0].nesting


def test_compiled_on_rank_0_only():
    result = check(prepare=lambda m, job: DDP(m) if job.rank else compile_then_wrap(m, job))
    assert (result.verdict, result.compiled_graphs) == ("not_compiled", [1, 0])
    assert "on rank 1." in result.reason


def miscompiled(graph, example_inputs):
    return lambda *args: [out + 0.01 * (out - out.detach()) for out in graph(*args)]


def test_a_fault_in_the_compiler_is_told_from_one_in_the_recipe():
    result = check(prepare=lambda model, job: DDP(torch.compile(model, backend=miscompiled)))
    assert culprit(result) == (1, 0, "gradient", "first.weight")
    assert result.without_compile_too is False
    assert "right without compile" in result.reason


def test_a_fault_in_the_compiler_under_dropout():
    result = check(
        prepare=lambda model, job: DDP(torch.compile(model, backend=miscompiled)),
        settings={"model": tiny(partial(Net, partial(nn.Dropout, 0.2)))},
    )
    assert culprit(result) == (1, 0, "gradient", "first.weight")


def test_no_all_reduce_under_dropout():
    result = check(
        prepare=lambda model, job: torch.compile(model, backend=job.backend),
        settings={"model": tiny(partial(Net, partial(nn.Dropout, 0.2)))},
    )
    assert result.verdict == "mismatch"
    assert (result.culprit.rank, result.without_compile_too) == (1, True)
    assert "replica" in result.reason


def test_a_buffer_that_only_compile_gets_wrong():
    class Drifting(nn.BatchNorm1d):
        def forward(self, x):
            out = super().forward(x)
            self.average.add_(x.detach().mean(0) * (1.01 if torch.compiler.is_compiling() else 1))
            return out

    def middle():
        module = Drifting(32)
        module.register_buffer("average", torch.zeros(32))
        return module

    result = check(settings={"model": tiny(partial(Net, middle))})
    assert culprit(result) == (1, 0, "buffer", "middle.average")


def test_a_draw_that_changes_nothing_does_not_cost_the_reference():
    class LayerDrop(nn.GELU):
        def forward(self, x):
            return (
                x if torch.compiler.disable(lambda: random.random())() < 0 else super().forward(x)
            )

    def double(model, job, step):
        model.first.weight.grad *= 2

    result = check(before_step=double, settings={"model": tiny(partial(Net, LayerDrop))})
    assert culprit(result) == (1, 0, "gradient", "first.weight")


def test_clipping_that_the_loop_forgot():
    result = check(settings={"clip_norm": 0.01})
    assert culprit(result) == (1, 0, "gradient", "first.weight")
