"""What is reported about compilation must be what happened, and watching must not change it."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from compile_cookbook import Cookbook
from compile_cookbook.core.store import Store
from compile_cookbook.instrument.model import structure
from recorded import recipe_launcher
from training import Net, check, compile_then_wrap, points, tiny, train


class Breaks(nn.Module):
    def forward(self, x):
        x = x.sin()
        print("a side effect")
        return x.cos()


def dynamo_counts():
    counters = torch._dynamo.utils.counters
    return dict(counters["stats"]), dict(counters["graph_break"])


def test_observing_changes_no_graph_and_adds_no_break():
    def unobserved():
        dist.init_process_group("gloo")
        model = DDP(torch.compile(Net(Breaks), backend="aot_eager"))
        for index in range(4):
            model(points(index, 8)[0]).sum().backward()
        return dynamo_counts()

    def observed(job):
        train(job)
        return dynamo_counts()

    with recipe_launcher() as launcher:
        expected = launcher.run(unobserved, 2, timeout=120).values
    result = check(observed, settings={"model": tiny(partial(Net, Breaks))})
    assert result.returned == expected
    assert result.compiled_graphs == [expected[0][0]["unique_graphs"]] * 2
    assert result.compiled_graphs[0] > 1
    assert any(
        "test_observer.py" in b.where and "print" in b.reason for b in result.ranks[0].breaks
    )


def test_a_break_in_a_loop_is_reported_with_the_function_that_it_leaves_eager():
    class Loops(nn.Module):
        def forward(self, x):
            for _ in range(2):
                x = x.sin()
                print("a side effect")
            return x

    breaks = check(settings={"model": tiny(partial(Net, Loops))}).ranks[0].breaks
    assert any(b.left_eager == "forward" and "print" in b.reason for b in breaks)


def test_a_compiled_loss_is_not_the_model():
    def loss_only(job):
        job.loss = torch.compile(
            lambda out, y: nn.functional.cross_entropy(out, y), backend="eager"
        )
        train(job, prepare=lambda model, job: DDP(model))

    result = check(loss_only)
    assert (result.verdict, result.compiled_graphs) == ("not_compiled", [1, 1])


def test_a_compiled_validation_pass_is_not_training():
    @torch.no_grad()
    def validate(model, job, step):
        torch.compile(model, backend="eager")(torch.ones(2, 16))

    result = check(prepare=lambda model, job: DDP(model), before_step=validate)
    assert (result.verdict, result.compiled_graphs) == ("not_compiled", [0, 0])


def test_a_warm_up_call_is_not_training():
    def warmed(model, job):
        torch.compile(model, backend="eager")(torch.ones(2, 16))
        return DDP(model)

    assert check(prepare=warmed).verdict == "not_compiled"


def test_the_share_of_compiled_parameters():
    def one_layer(model, job):
        model.second = torch.compile(model.second, backend=job.backend)
        return DDP(model)

    facts = check(prepare=one_layer).ranks[1]
    assert facts.compiled_share == pytest.approx(33 * 32 / (17 * 32 + 33 * 32 + 33 * 4))
    assert facts.nesting == "DistributedDataParallel(Net[1 × OptimizedModule(Linear)])"


def test_a_copy_of_the_model_is_followed():
    result = check(prepare=lambda model, job: compile_then_wrap(copy.deepcopy(model), job))
    assert (result.verdict, result.ranks[0].compiled_share) == ("pass", 1.0)


def test_recompiles_have_a_step_and_a_reason():
    growing = replace(tiny(), batch=lambda index, size: points(index, size + (index >= 4)))
    (recompile,) = check(settings={"model": growing}).ranks[0].recompiles
    assert (recompile.step, recompile.function) == (3, "forward")
    assert "size mismatch" in recompile.reason


@pytest.mark.parametrize(
    ("last_compiled", "verdict", "words"),
    [(3, "pass", "Rank 0 ran step 4 uncompiled."), (2, "not_compiled", "eagerly from step 3 on")],
)
def test_steps_that_fall_back_to_eager_are_reported(last_compiled, verdict, words):
    def give_up(model, job, step):
        if step == last_compiled:
            torch.compiler.set_stance("force_eager")

    result = check(after_step=give_up)
    assert result.verdict == verdict and words in repr(result)


def test_bucket_tables_hold_every_parameter_once():
    def wide():
        return nn.Sequential(nn.Linear(16, 600), nn.Linear(600, 600), nn.Linear(600, 4))

    sizes = {name: parameter.nbytes for name, parameter in wide().named_parameters()}
    result = check(settings={"model": tiny(wide)})
    (split,) = result.ranks[0].splits
    assert [bucket.parameters[0] for bucket in split] == ["2.weight", "0.weight"]
    for buckets in (split, result.ranks[0].ddp_buckets):
        assert sorted(name for bucket in buckets for name in bucket.parameters) == sorted(sizes)
        assert all(b.bytes == sum(sizes[name] for name in b.parameters) for b in buckets)
    assert result.compiled_graphs == [2, 2]

    off = check(settings={"model": tiny(wide), "optimize_ddp": "off"})
    assert (off.compiled_graphs, off.ranks[0].splits) == ([1, 1], [])


def test_a_checks_own_optimize_ddp_outranks_the_pages():
    book = Cookbook(device="cpu", optimize_ddp=False, steps=1)
    variant = partial(
        train,
        prepare=lambda model, job: DDP(torch.compile(model, backend="eager"), bucket_cap_mb=1),
    )
    assert book.check("on", variant, recommended=False, optimize_ddp=True).compiled_graphs == [4, 4]


def test_a_child_called_module_keeps_its_name():
    model = nn.ModuleDict({"module": nn.Linear(2, 2)})
    assert list(structure.parameters(model)) == ["module.weight", "module.bias"]


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6.0).reshape(2, 3).T,
        torch.tensor(3),
        torch.ones(1, dtype=torch.bfloat16).expand(4),
        torch.tensor([True, False]),
        torch.empty(0, 3),
        torch.eye(3).to_sparse(),
    ],
)
def test_the_store_gives_back_what_it_took(tensor, tmp_path):
    loaded = Store(tmp_path, "subject").put_tensor(tensor).load()
    assert loaded.dtype == tensor.dtype
    assert torch.equal(loaded, tensor.to_dense())


@pytest.mark.parametrize(("size", "files"), [(5, 0), (5000, 2)])
def test_the_store_keeps_equal_tensors_once_and_copies_at_once(size, files, tmp_path):
    run, tensor = Store(tmp_path, "run"), torch.ones(size)
    first, second = run.put_tensor(tensor), run.put_tensor(tensor.clone())
    tensor.zero_()
    assert first == second != run.put_tensor(tensor)
    assert first.load().sum() == size
    assert len(list(tmp_path.glob("tensors/*"))) == files


def test_a_validation_pass_with_gradients_on_is_not_training():
    def validate(model, job, step):
        torch.compile(model, backend="eager")(torch.ones(2, 16))

    result = check(prepare=lambda model, job: DDP(model), before_step=validate)
    assert (result.verdict, result.compiled_graphs) == ("not_compiled", [0, 0])
