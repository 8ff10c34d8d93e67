"""A schedule, or an optimizer that computes in 16 bits, is no wrong update. A fault still is."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.optim import lr_scheduler

from compile_cookbook import Workload
from compile_cookbook.core.formats.results import Note
from compile_cookbook.core.recording import Hyperparameters, OptimizerGroup, Step, in_memory
from compile_cookbook.core.settings import Settings
from compile_cookbook.instrument.hyperparameters import numbers_in, plain_numbers
from compile_cookbook.judge.decide import first_finding, first_unjudgeable
from compile_cookbook.reference.schedule import lost_its_place
from compile_cookbook.reference.updates import replay_updates
from compile_cookbook.report.sentences.verdict import sentence
from compile_cookbook.workloads.plan import Loop, Plan
from training import check, compile_then_wrap, culprit, sgd, tiny, train

needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has no Muon")


def plain_step(optimizer, number, rank):
    optimizer.step()


def simulate(workload, optimizer=None, step=plain_step, *, seed=0, named=True, steps=3):
    """Train two replicas in this process, and judge their updates against the workload's."""
    settings = Settings(device="cpu", dist_backend="gloo", steps=steps, seed=seed)
    plan = Plan(settings, workload, Path(), Loop())
    recorded = [[] for _ in range(steps)]
    for rank in range(2):
        model = plan.build_model()
        parameters = dict(model.named_parameters())
        own, used = (optimizer or workload.optimizer)(model.parameters()), []
        own.register_step_pre_hook(partial(note_groups, used, parameters if named else {}))
        for number in range(1, steps + 1):
            model.zero_grad()
            for data_rank in range(2):
                ((inputs, targets),) = plan.micro_batches(number, data_rank, torch.device("cpu"))
                (workload.loss(model(inputs), targets) / 2).backward()
            gradients = in_memory({name: one.grad.clone() for name, one in parameters.items()})
            step(own, number, rank)
            weights = in_memory({name: one.detach().clone() for name, one in parameters.items()})
            seen = Hyperparameters([list(used)])
            recorded[number - 1].append(Step(0.0, gradients, weights, hyperparameters=seen))
    return replay_updates(plan, recorded, recorded, [set()] * steps)


def note_groups(used, parameters, optimizer, args, kwargs):
    used.clear()
    for position, group in enumerate(optimizer.param_groups):
        ids = set(map(id, group["params"]))
        names = frozenset(name for name, one in parameters.items() if id(one) in ids)
        used.append(OptimizerGroup(position, names, plain_numbers(numbers_in(group))))


def passes(found):
    assert found.rows
    assert not first_finding(found.rows)
    assert not first_unjudgeable(found.rows)
    return [note.kind for note in found.notes]


def first_wrong(found):
    row = first_finding(found.rows)
    assert row, "The fault was not found."
    return row.step, row.rank


# Schedules


def scheduled(make_scheduler, optimizer=None):
    def build(parameters):
        built = (optimizer or tiny().optimizer)(parameters)
        built.scheduler = make_scheduler(built)
        return built

    return build


def step_both(optimizer, number, rank):
    optimizer.step()
    optimizer.scheduler.step()


def by_hand(value, key="lr"):
    def step(optimizer, number, rank):
        optimizer.param_groups[0][key] = value(number, rank)
        optimizer.step()

    return step


WARM_UP = partial(lr_scheduler.LambdaLR, lr_lambda=lambda count: count / 4)
ONE_CYCLE = partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=10)
DECAY = partial(lr_scheduler.ExponentialLR, gamma=0.5)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("scheduler", [WARM_UP, ONE_CYCLE, DECAY])
@pytest.mark.parametrize("optimizer", [tiny().optimizer, sgd], ids=["adamw", "sgd"])
def test_a_scheduler_is_followed(optimizer, scheduler, named):
    workload = tiny(optimizer=optimizer)
    found = simulate(workload, scheduled(scheduler, optimizer), step_both, named=named)
    assert passes(found) == [Note.SCHEDULE_FOLLOWED]


def test_a_rate_that_is_set_by_hand_is_followed():
    found = simulate(tiny(), step=by_hand(lambda number, rank: number / 100))
    assert passes(found) == [Note.SCHEDULE_FOLLOWED]
    assert "0.01 in the first step and 0.03 in the last" in sentence(found.notes[0])


def test_each_group_follows_its_own_schedule():
    def two_groups(parameters):
        first, *rest = parameters
        return sgd([{"params": [first], "lr": torch.tensor(0.01)}, {"params": rest}])

    two_rates = partial(lr_scheduler.LambdaLR, lr_lambda=[lambda n: 1 + n, lambda n: 0.5**n])
    found = simulate(tiny(optimizer=two_groups), scheduled(two_rates, two_groups), step_both)
    assert passes(found) == [Note.SCHEDULE_FOLLOWED]


def test_a_scheduler_that_changes_nothing_gets_no_note():
    constant = partial(lr_scheduler.LambdaLR, lr_lambda=lambda count: 1)
    assert passes(simulate(tiny(), scheduled(constant), step_both)) == []


@pytest.mark.parametrize(
    ("rate", "where"),
    [
        (lambda number, rank: 0.01, (1, 0)),
        (lambda number, rank: number / 100 * (1 + rank), (1, 1)),
        (lambda number, rank: (2.5 - number) / 100, (3, 0)),
    ],
    ids=["another_constant", "ranks_differ", "negative"],
)
def test_a_wrong_rate(rate, where):
    assert first_wrong(simulate(tiny(), step=by_hand(rate))) == where


def test_a_scheduler_that_keeps_the_rate_at_zero():
    never = partial(lr_scheduler.LambdaLR, lr_lambda=lambda count: 0)
    assert first_wrong(simulate(tiny(), scheduled(never), step_both)) == (1, 0)


@pytest.mark.parametrize("times", [0, 2])
def test_a_lost_or_doubled_step_under_a_schedule(times):
    def step(optimizer, number, rank):
        for _ in range(times if number == 2 else 1):
            optimizer.step()
        optimizer.scheduler.step()

    assert first_wrong(simulate(tiny(), scheduled(DECAY), step)) == (2, 0)


@pytest.mark.parametrize("option", [{"betas": (0.9, 0.9)}, {"weight_decay": 0.5}])
def test_a_scheduler_excuses_no_other_hyperparameter(option):
    other = scheduled(ONE_CYCLE, partial(torch.optim.AdamW, **option))
    assert first_wrong(simulate(tiny(), other, step_both))


def test_a_schedule_inside_the_workloads_optimizer_is_not_replaced():
    def decaying(parameters, factor=0.5):
        optimizer = sgd(parameters)
        group = optimizer.param_groups[0]
        optimizer.register_step_post_hook(lambda *_: group.update(lr=group["lr"] * factor))
        return optimizer

    workload = tiny(optimizer=decaying)
    assert passes(simulate(workload)) == []
    assert first_wrong(simulate(workload, partial(decaying, factor=0.9))) == (2, 0)

    def too_fast(parameters):
        optimizer = decaying(parameters)
        optimizer.param_groups[0]["lr"] *= 10
        return optimizer

    assert first_wrong(simulate(workload, too_fast)) == (1, 0)


def test_a_group_that_the_schedule_keeps_at_zero():
    def two_groups(parameters):
        first, *rest = parameters
        return sgd([{"params": [first]}, {"params": rest}])

    rates = partial(lr_scheduler.LambdaLR, lr_lambda=[lambda n: 0.9**n, lambda n: 0])
    assert first_wrong(
        simulate(tiny(optimizer=two_groups), scheduled(rates, two_groups), step_both)
    )


def test_a_long_warm_up_does_not_hide_that_the_optimizer_never_steps():
    slow = scheduled(partial(lr_scheduler.LambdaLR, lr_lambda=lambda count: count / 1e6), sgd)

    def only_the_scheduler(optimizer, number, rank):
        kept = [one.detach().clone() for one in optimizer.param_groups[0]["params"]]
        step_both(optimizer, number, rank)
        for one, before in zip(optimizer.param_groups[0]["params"], kept, strict=True):
            one.data.copy_(before)

    assert passes(simulate(tiny(optimizer=sgd), slow, step_both))
    assert first_wrong(simulate(tiny(optimizer=sgd), slow, only_the_scheduler))


@pytest.mark.parametrize(
    ("values", "counts", "is_lost"),
    [
        ([1, 2, 3, 4], [0, 1, 2, 3], False),
        ([1, 2, 1, 2], [0, 1, 2, 3], False),  # The schedule is a cycle.
        ([8, 4, 2, 1], [0, 1, 0, 1], False),  # ExponentialLR goes on from the restored rate.
        ([1, 2, 1, 2], [0, 1, 0, 1], True),
        ([1, 2, 3, 2], [0, 1, 0, 1], True),  # Only the optimizer was restored.
        ([9, 8, 6, 5], [1, 2, 1, 2], True),  # CosineAnnealingLR builds on the restored rate.
        ([1, 2, 2, 3], [0, 1, 1, 2], True),  # The scheduler was saved before it stepped.
        ([1, 2, 3, 3], [0, 1, None, None], True),
        ([1, 2, 3, 4], [None] * 4, False),
        ([1, 2, 1, 2], [None] * 4, True),
        ([1, 1, 5, 5], [None] * 4, True),
    ],
)
def test_a_schedule_across_a_restart(values, counts, is_lost):
    assert lost_its_place(values, counts, 2) == is_lost


def train_with_schedule(
    job, order="scheduler_first", compiled=False, zero=False, keep=(), late=False
):
    dist.init_process_group(job.dist_backend, timeout=job.timeout)
    plain = job.model()
    model = compile_then_wrap(plain, job)
    if zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=3e-3)
    else:
        optimizer = job.optimizer(model.parameters())
    if compiled:
        optimizer.param_groups[0]["lr"] = torch.tensor(optimizer.param_groups[0]["lr"])
    scheduler = (
        None if order == "by_hand" else (DECAY if compiled or zero else ONE_CYCLE)(optimizer)
    )
    parts = {"model": plain, "optimizer": optimizer, "scheduler": scheduler}
    for name in keep if job.resumed else ():
        parts[name].load_state_dict(torch.load(job.scratch / name, weights_only=False))
    if late and job.resumed:  # Building a scheduler sets the rate to that of the first step.
        parts["scheduler"] = scheduler = ONE_CYCLE(optimizer)
        scheduler.load_state_dict(torch.load(job.scratch / "scheduler", weights_only=False))
    step = torch.compile(optimizer.step, backend=job.backend) if compiled else optimizer.step
    for inputs, targets in job.batches():
        loss = job.loss(model(inputs), targets)
        loss.backward()
        if order == "by_hand":
            optimizer.param_groups[0]["lr"] *= 0.5
        step()
        if order == "scheduler_first":
            scheduler.step()
        job.record(model, loss)
        if order == "record_first":
            scheduler.step()
        optimizer.zero_grad()
    for name in keep if job.rank == 0 and not job.resumed else ():
        torch.save(parts[name].state_dict(), job.scratch / name)
    dist.destroy_process_group()


QUICK = {"backend": "eager", "steps": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"order": "record_first", "zero": True},
        {"compiled": True},
        {"compiled": True, "order": "by_hand"},
    ],
    ids=["one_cycle", "zero", "compiled", "compiled_by_hand"],
)
def test_a_real_run_with_a_schedule(options):
    # With no state to create in its first step, a compiled optimizer has no reason to recompile.
    stateless = partial(torch.optim.SGD, lr=0.1)
    workload = tiny(optimizer=stateless) if options.get("compiled") else tiny()
    result = check(train_with_schedule, settings={**QUICK, "model": workload}, **options)
    assert result.verdict == "pass", repr(result)
    assert Note.SCHEDULE_FOLLOWED in result.note_kinds
    assert not [one for one in result.ranks[0].breaks if "hyperparameters" in one.where]
    assert not result.ranks[0].recompiles


@pytest.mark.slow
def test_a_restart_must_restore_the_scheduler():
    settings = {**QUICK, "steps": 4, "restart_after": 2}
    restart = partial(check, train_with_schedule, settings=settings)
    assert restart(keep=["model", "optimizer", "scheduler"]).verdict == "pass"
    result = restart(keep=["model", "optimizer"])
    assert culprit(result) == (3, 0, "update", "first.weight")
    assert "did not carry on" in result.reason
    built_late = restart(keep=["model", "optimizer", "scheduler"], late=True)
    assert "did not carry on" in built_late.reason


# Optimizers that compute in 16 bits


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64, bias=False), nn.Linear(64, 32, bias=False)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


def rolled(index, size):
    x = torch.randn(size, 32)
    return x, x.roll(1, 1)


def torch_muon(parameters, **options):
    return torch.optim.Muon(parameters, **{"lr": 0.02, **options})


MUON = Workload(Blocks, rolled, nn.functional.mse_loss, optimizer=torch_muon)


def orthogonalise(matrix, shards=1):
    """With several `shards`, this rounds as ranks do when they add up their partial products."""
    x = matrix.to(torch.bfloat16)
    x = x.T if len(matrix) > matrix.shape[1] else x
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = sum(part @ part.T for part in x.chunk(shards, 1))
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.T if len(matrix) > matrix.shape[1] else x


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon trains the matrices except the last one, and AdamW trains the rest."""

    def __init__(self, parameters, change=orthogonalise, adam_rate=3e-3):
        parameters = list(parameters)
        matrices = [one for one in parameters if one.ndim == 2][:-1]
        rest = [one for one in parameters if not any(one is matrix for matrix in matrices)]
        super().__init__([{"params": matrices}, {"params": rest, "lr": adam_rate}], {"lr": 0.02})
        self.change, self.adam = change, torch.optim.AdamW([self.param_groups[1]])

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            update = self.change(momentum.lerp_(weight.grad, 0.05))
            weight.add_(update, alpha=-self.param_groups[0]["lr"])
        self.adam.step()


MIXED = tiny(optimizer=MuonWithAdamW)
SHARDED = partial(orthogonalise, shards=2)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("batch_size", [1, 8, 64])
def test_muon_with_other_rounding_passes(seed, batch_size):
    workload = replace(MIXED, batch_size=batch_size)
    found = simulate(workload, partial(MuonWithAdamW, change=SHARDED), seed=seed)
    assert passes(found) == [Note.LOW_PRECISION_OPTIMIZER]
    assert set(found.notes[0].facts["names"]) <= {"first.weight", "second.weight"}


@needs_muon
@pytest.mark.parametrize("nesterov", [True, False])
def test_torchs_muon_passes_with_a_schedule(nesterov):
    muon = partial(torch_muon, nesterov=nesterov)
    found = simulate(replace(MUON, optimizer=muon), scheduled(WARM_UP, muon), step_both)
    assert Note.SCHEDULE_FOLLOWED in passes(found)


def with_garbage(matrix):
    """Add noise only in directions that the gradient does not have."""
    left, values, right = torch.linalg.svd(matrix)
    rank = int((values > 1e-5 * values[0]).sum())
    noise = left[:, rank:] @ torch.randn(len(left) - rank, len(right) - rank) @ right[rank:]
    return SHARDED(matrix) + noise / 2


FAULTS = {
    "each_row_shard_alone": lambda m: torch.cat([*map(orthogonalise, m.chunk(2))]),
    "each_column_shard_alone": lambda m: torch.cat([*map(orthogonalise, m.chunk(2, 1))], 1),
    "rate_too_high": lambda m: 1.5 * SHARDED(m),
    "reversed": lambda m: -SHARDED(m),
    "skipped": torch.zeros_like,
    "sgd": lambda m: m,
    "sgd_of_the_right_size": lambda m: m * SHARDED(m).norm() / m.norm(),
    "garbage": with_garbage,
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_muon_is_found(fault, seed):
    found = simulate(MIXED, partial(MuonWithAdamW, change=FAULTS[fault]), seed=seed)
    assert first_wrong(found) == (1, 0)


def test_adamw_beside_muon_keeps_its_narrow_tolerance():
    found = simulate(MIXED, partial(MuonWithAdamW, change=SHARDED, adam_rate=3e-3 * 1.002))
    failed = {row.name for row in found.rows if row.failed}
    assert "last.weight" in failed
    assert not failed & {"first.weight", "second.weight"}


def fsdp2(model, job):
    model.compile(backend=job.backend)
    return fully_shard(model, mesh=init_device_mesh("cpu", (job.world_size,)))


def tensor_parallel(model, job):
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (job.world_size,)), plan)
    return torch.compile(model, backend=job.backend)


@needs_muon
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("prepare", [compile_then_wrap, fsdp2, tensor_parallel])
def test_a_real_run_with_muon(prepare, seed):
    tp_size = 2 if prepare is tensor_parallel else 1
    settings = {**QUICK, "model": MUON, "seed": seed, "tp_size": tp_size}
    result = check(train, settings=settings, prepare=prepare)
    assert result.verdict == "pass", repr(result)
    assert prepare is compile_then_wrap or Note.LOW_PRECISION_OPTIMIZER in result.note_kinds


def train_each_shard_alone(job):
    dist.init_process_group(job.dist_backend, timeout=job.timeout)
    model = fsdp2(job.model(), job)
    shards = {one: one.detach().to_local() for one in model.parameters()}
    optimizer = job.optimizer(list(shards.values()))
    for inputs, targets in job.batches():
        loss = job.loss(model(inputs), targets)
        loss.backward()
        for parameter, shard in shards.items():
            shard.grad = parameter.grad.to_local()
        optimizer.step()
        job.record(model, loss)
        model.zero_grad()
    dist.destroy_process_group()


@needs_muon
@pytest.mark.slow
def test_a_real_run_that_orthogonalises_each_shard_alone():
    result = check(train_each_shard_alone, settings={**QUICK, "model": MUON})
    assert culprit(result)[:3] == (1, 0, "update")
    assert result.without_compile_too


@pytest.mark.slow
def test_a_real_run_with_a_hand_written_muon_beside_adamw():
    result = check(train, settings={**QUICK, "model": MIXED}, prepare=fsdp2)
    assert result.verdict == "pass", repr(result)
