"""Sharded runs: correct ones pass on whole tensors, and planted sharding faults are found."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from compile_cookbook import Cookbook, UsageError
from training import check, culprit, sgd, tiny

TP = {"tp_size": 2, "model": tiny(optimizer=sgd)}
TWO_D = {**TP, "world_size": 4, "steps": 2}


def mesh_of(job):
    shape = (job.world_size // job.tp_size, job.tp_size)
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))


def fsdp2(model, job, divide_by=None):
    mesh = mesh_of(job)
    if job.tp_size > 1:
        parallelize_module(
            model, mesh["tp"], {"first": ColwiseParallel(), "second": RowwiseParallel()}
        )
    model.compile(backend=job.backend)
    fully_shard(model, mesh=mesh["dp"])
    if divide_by:
        model.set_gradient_divide_factor(divide_by)
        model.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum.
    return model


def fsdp1(model, job, use_orig_params=True):
    model.compile(backend=job.backend)
    return FSDP(model, device_id=job.device, use_orig_params=use_orig_params)


def tensor_parallel(model, job, second=None):
    plan = {"first": ColwiseParallel(), "second": second or RowwiseParallel()}
    parallelize_module(model, mesh_of(job)["tp"], plan)
    return torch.compile(model, backend=job.backend)


@pytest.mark.parametrize(
    ("prepare", "settings", "held"),
    [
        (fsdp2, {}, 1 / 2),
        (fsdp2, {"world_size": 3, "steps": 2}, 1 / 3),
        (fsdp1, {}, 1 / 2),
        (tensor_parallel, TP, (544 / 2 + 1024 / 2 + 32 + 132) / 1732),
        (fsdp2, TWO_D, (544 / 2 + 1024 / 2 + 32 + 132) / 1732 / 2),
    ],
    ids=["fsdp2", "uneven", "fsdp1", "tp", "2d"],
)
def test_correct_sharding_passes_and_reports_its_share(prepare, settings, held):
    result = check(prepare=prepare, settings=settings)
    assert result.verdict == "pass", repr(result)
    assert result.held_share == pytest.approx(held)
    assert [facts.compiled_share for facts in result.ranks] == [1.0] * result.world_size
    assert not any(facts.recompiles for facts in result.ranks)
    assert ("replicas agree" in result.reason) == (result.tp_size > 1)


@pytest.mark.parametrize(
    ("prepare", "settings"),
    [(fsdp2, {}), (fsdp1, {}), (fsdp2, TWO_D)],
    ids=["fsdp2", "fsdp1", "2d"],
)
@pytest.mark.slow
def test_the_control_takes_on_the_subjects_weights_shard_by_shard(prepare, settings):
    def tamper(model, job, step):
        if torch._dynamo.utils.counters["stats"]:  # Only in the compiled run.
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad.neg_()

    result = check(prepare=prepare, before_step=tamper, settings=settings)
    assert (result.verdict, result.without_compile_too) == ("mismatch", False), repr(result)
    assert max(row.step for row in result.control_worst) > 1
    assert not any(row.failed for row in result.control_worst)


def two_stages(job, skew=1.0):
    dist.init_process_group(job.dist_backend)
    model = job.model()
    for name in ("first", "middle") if job.rank else ("second", "last"):
        setattr(model, name, None)

    def forward(x):
        if model.first is not None:
            return model.middle(model.first(x))
        return model.last(torch.tanh(model.second(x)))

    model.forward = torch.compile(forward, backend=job.backend)
    stage = PipelineStage(model, job.rank, 2, job.device)
    schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=job.loss)
    optimizer = job.optimizer(model.parameters())
    for inputs, targets in job.batches():
        losses = []
        if job.rank:
            schedule.step(target=targets, losses=losses)
            model.last.bias.grad *= skew
        else:
            schedule.step(inputs)
        optimizer.step()
        job.record(model, torch.stack(losses).mean() if losses else None)
        optimizer.zero_grad()


@pytest.mark.slow
def test_no_rank_needs_the_whole_model_or_a_loss():
    result = check(two_stages, settings=TP)
    assert (result.verdict, result.held_share) == ("pass", 0.5), repr(result)
    assert result.ranks[0].losses == [None] * 4
    assert culprit(check(two_stages, skew=1.001, settings=TP)) == (1, 1, "gradient", "last.bias")


def test_a_wrong_placement():
    def rows_called_columns(model, job):
        whole = model.second.weight.detach().clone()
        compiled = tensor_parallel(model, job)
        rows = whole.chunk(2, dim=0)[job.rank].reshape(32, 16)
        mesh = model.second.weight.device_mesh
        model.second.weight = torch.nn.Parameter(DTensor.from_local(rows, mesh, [Shard(1)]))
        return compiled

    result = check(prepare=rows_called_columns, settings=TP)
    assert culprit(result) == (1, 0, "loss", "loss")
    assert result.without_compile_too is True


def test_a_missing_reduction_in_the_forward_pass():
    unreduced = RowwiseParallel(output_layouts=Partial())
    result = check(prepare=partial(tensor_parallel, second=unreduced), settings=TP)
    assert culprit(result) == (1, 0, "loss", "loss")


@pytest.mark.slow
def test_a_missing_reduction_over_the_data_parallel_ranks():
    result = check(prepare=tensor_parallel, settings=TWO_D)
    assert culprit(result) == (1, 0, "gradient", "first.weight")
    assert "replicas differ" in result.reason


@pytest.mark.slow
def test_gradients_divided_by_the_world_size_not_the_data_parallel_size():
    result = check(prepare=partial(fsdp2, divide_by=4), settings=TWO_D)
    assert culprit(result) == (1, 0, "gradient", "first.weight")
    assert result.culprit.scale == pytest.approx(0.5)


def test_one_ranks_shard_off_by_a_thousandth():
    def tamper(model, job, step):
        if (job.rank, step) == (1, 2):
            model.second.weight.grad.to_local().mul_(1.001)

    assert culprit(check(prepare=fsdp2, before_step=tamper)) == (2, 1, "gradient", "second.weight")


@pytest.mark.slow
def test_a_gradient_that_one_rank_lacks_is_found():
    def drop(model, job, step):
        if job.rank == 1:
            model.last.bias.grad = None

    result = check(prepare=fsdp2, after_step=drop)
    assert result.verdict == "mismatch"
    assert result.culprit.name == "last.bias"


@pytest.mark.slow
def test_flat_parameters_are_judged_too():
    flat = partial(fsdp1, use_orig_params=False)
    assert check(prepare=flat).verdict == "not_compiled"

    def tamper(model, job, step):
        if job.rank == 1:
            next(model.parameters()).grad[-4:] *= 2

    assert culprit(check(prepare=flat, before_step=tamper)) == (1, 1, "gradient", "last.bias")


def with_restart(job, keep=("model", "optimizer"), compile_again=True):
    dist.init_process_group(job.dist_backend)
    plain = job.model()
    optimizer = job.optimizer(plain.parameters())
    parts = {"model": plain, "optimizer": optimizer}
    for name in keep if job.resumed else ():
        parts[name].load_state_dict(torch.load(job.scratch / name))
    if compile_again or not job.resumed:
        plain.compile(backend=job.backend)
    model = torch.nn.parallel.DistributedDataParallel(plain)
    for inputs, targets in job.batches():
        loss = job.loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        job.record(model, loss)
        optimizer.zero_grad()
    for name, part in parts.items() if job.rank == 0 and not job.resumed else ():
        torch.save(part.state_dict(), job.scratch / name)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.slow
def test_a_restart_at_another_world_size(world_size):
    result = check(with_restart, settings={"restart_after": 2, "restart_world_size": world_size})
    assert result.verdict == "pass", repr(result)
    assert [len(facts.losses) for facts in result.ranks] == {1: [4, 2], 3: [4, 4, 2]}[world_size]


@pytest.mark.slow
def test_what_a_restart_can_lose():
    restart = partial(check, with_restart, settings={"restart_after": 2})
    assert culprit(restart(keep=["optimizer"])) == (3, 0, "loss", "loss")
    assert culprit(restart(keep=["model"])) == (3, 0, "update", "first.weight")
    assert restart(compile_again=False).verdict == "not_compiled"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"world_size": 3, "tp_size": 2}, "World sizes that fit: 2, 4, 6, 8"),
        ({"world_size": 6, "tp_size": 4}, "tp_size can be 2"),
        ({"world_size": 6, "tp_size": 3}, "4 attention heads.*tp_size that fit: 1, 2, 4"),
        ({"world_size": 3, "tp_size": 3}, "world_size that fit: 1, 2, 4"),
    ],
)
def test_a_mesh_that_does_not_fit(settings, words):
    with pytest.raises(UsageError, match=words):
        Cookbook(**settings)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"restart_after": 4}, "a step after it"),
        ({"restart_after": 0}, "a step before it"),
        ({"restart_world_size": 3}, "needs restart_after"),
        ({"tp_size": 2, "restart_after": 2, "restart_world_size": 3}, "does not make a mesh"),
        ({"accumulate": 0}, "1 or more"),
        ({"clip_norm": -1}, "above 0"),
    ],
)
def test_a_loop_that_cannot_be_run(settings, words):
    with pytest.raises(UsageError, match=words):
        check(settings=settings)


def test_a_check_that_needs_more_ranks_than_the_machine_has_is_unsupported():
    result = check(settings={"world_size": 100_000})
    assert result.verdict == "unsupported"
    assert "needs 100000 ranks" in result.reason
    assert "unsupported" in result._repr_html_()
