"""Mistakes in a script's data and updates. With --fixed, each script must pass in silence."""

import pytest

from loader_scripts import COMPILE, STEP, write
from user_scripts import check
from user_scripts import write as write_without_a_loader

pytestmark = pytest.mark.slow

AUGMENTED = """
class Noisy(D.Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(rank)
    def __len__(self):
        return len(points)
    def __getitem__(self, index):
        return points[index] + self.generator.normal(), points[index, :4].argmax()
def seed_worker(number):
    worker = D.get_worker_info()
    worker.dataset.generator = np.random.default_rng({seed})
dataset = Noisy()
"""
WORKERS = "D.DataLoader(dataset, 8, sampler=sampler, num_workers=2, worker_init_fn={})"
STREAM = """
class Stream(D.IterableDataset):
    def __iter__(self):
        own = list(zip(points, points[:, :4].argmax(1)))[rank::world]
        return iter(own if FAULT else own[D.get_worker_info().id :: 2])
dataset = Stream()
"""
TIED = """
net[2].weight = net[1].weight
net.load_state_dict({k: v.clone() for k, v in net.state_dict().items()}, assign=FAULT)
"""
CASES = {
    "a_generator_that_each_worker_copies": (
        {
            "dataset": AUGMENTED.format(seed="worker.seed"),
            "loader": WORKERS.format("None if FAULT else seed_worker"),
            "epochs": "1",
        },
        "same_in_workers",
    ),
    "workers_seeded_by_their_number": (
        {
            "dataset": AUGMENTED.format(seed="number if FAULT else worker.seed"),
            "loader": WORKERS.format("seed_worker"),
        },
        "same_each_epoch",
    ),
    "a_stream_that_every_worker_reads": (
        {
            "dataset": STREAM,
            "sampler": "None",
            "loader": "D.DataLoader(dataset, 8, num_workers=2)",
            "new_epoch": "",
        },
        "same_in_workers",
    ),
    "one_epoch_number_or_no_shuffling": (
        {
            "sampler": "D.DistributedSampler(dataset, shuffle=FAULT)",
            "new_epoch": "sampler.set_epoch(0)",
        },
        "same_each_epoch",
    ),
    "noise_from_one_seed_or_only_dropout": (
        {
            "net": "nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.2), nn.Linear(32, 4))",
            "setup": "generator = torch.Generator().manual_seed(7)",
            "loss": "x = x + torch.randn(x.shape, generator=generator) if FAULT else x\n"
            "loss = F.cross_entropy(model(x), y)",
        },
        "same_noise",
    ),
    "noise_for_each_ranks_own_batch_or_for_one_that_they_divide": (
        {
            "sampler": "D.DistributedSampler(dataset, *(() if FAULT else (1, 0)))",
            "loss": "x = x + torch.randn_like(x)\n"
            "rows = slice(None) if FAULT else slice(rank, None, 2)\n"
            "loss = F.cross_entropy(model(x[rows]), y[rows])",
        },
        "same_noise",
    ),
    "a_plateau_of_each_ranks_own_loss": (
        {
            "setup": "schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)",
            "epoch_end": "last = loss.detach()\nif not FAULT: dist.all_reduce(last)\n"
            "schedule.step(last)",
        },
        "rates_differ",
    ),
    "a_load_that_unties": (
        {
            "net": "nn.Sequential(nn.Linear(16, 4), nn.Linear(4, 4), nn.Linear(4, 4))",
            "wrap": TIED + COMPILE + "model = DDP(net)",
        },
        "untied_weights",
    ),
    "a_second_optimizer_that_is_not_cleared": (
        {
            "optimizer": "torch.optim.SGD(net[0].parameters(), lr=0.1)",
            "setup": "other = torch.optim.SGD(net[2].parameters(), lr=0.1)",
            "update": """
                optimizer.zero_grad(set_to_none=False)
                loss.backward()
                optimizer.step()
                if not FAULT: other.zero_grad()
                F.cross_entropy(model(x), y).backward()
                other.step()
            """,
        },
        "never_cleared",
    ),
    "bf16_weights_with_a_warm_up": (
        {
            "wrap": "net.bfloat16()\n" + COMPILE + "model = DDP(net)",
            "optimizer": "torch.optim.AdamW(model.parameters(), lr=2e-5 if FAULT else 3e-3)",
            "setup": "schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-3, 1, 999)",
            "loss": "loss = F.cross_entropy(model(x.bfloat16()).float(), y)",
            "update": STEP + "schedule.step()",
        },
        "updates_rounded_away",
    ),
    "a_schedule_in_epochs_that_steps_with_each_batch": (
        {
            "setup": "length = 2 if FAULT else 2 * len(loader)\n"
            "schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, length)",
            "update": STEP + "schedule.step()",
        },
        "rate_is_zero",
    ),
}


@pytest.mark.parametrize("fixed", [False, True], ids=["faulty", "fixed"])
@pytest.mark.parametrize("name", CASES)
def test_only_the_faulty_script_gets_its_warning(name, fixed, tmp_path):
    parts, kind = CASES[name]
    result = check(write(tmp_path, **parts), ["--fixed"] if fixed else [], steps=None)
    print(repr(result))
    assert result.verdict == "pass"
    assert [one.kind for one in result.warnings] == ([] if fixed else [kind])


# Every rank gets the same `drawn`, from the global generator, and its own `real`.
WITHOUT_A_LOADER = {
    "noise_added_to_each_ranks_own_data": ("model(real + drawn).square().mean()", ["same_noise"]),
    "noise_as_the_only_input": ("F.mse_loss(model(drawn), real[:, :4])", ["same_noise"]),
    "noise_as_the_only_input_and_a_masked_loss": (
        "(model(drawn) * (real[:, :1] > 0)).square().mean()",
        ["same_noise"],
    ),
    "some_rows_of_each_ranks_own_data": ("model(real + drawn)[:4].square().mean()", ["same_noise"]),
    "own_terms_of_the_loss": ("model(drawn).square().mean(1)[rank::2].mean()", []),
    "own_rows_of_the_output": ("model(drawn)[rank::2].square().mean()", []),
    "own_chunk_of_the_output": ("model(drawn).chunk(2)[rank].square().mean()", []),
    "own_rows_of_the_input": ("model(drawn[rank::2]).square().mean()", []),
    "one_batch_that_is_not_divided": ("model(drawn).square().mean()", ["same_batches"]),
}


@pytest.mark.parametrize("name", WITHOUT_A_LOADER)
def test_equal_draws_are_right_only_for_a_batch_that_the_ranks_divide(name, tmp_path):
    loss, kinds = WITHOUT_A_LOADER[name]
    loop = "drawn, real = torch.randn(8, 16), torch.randn(8, 16, generator=data)\n"
    loop += f"loss = {loss}\n{STEP}"
    result = check(write_without_a_loader(tmp_path, loop=loop, backend="eager"))
    assert (result.verdict, [one.kind for one in result.warnings]) == ("pass", kinds), repr(result)


def test_equal_indices_into_each_ranks_own_data_are_not_one_batch(tmp_path):
    parts = {
        "dataset": "dataset = D.TensorDataset(torch.arange(48), torch.zeros(48).long())",
        "sampler": "D.DistributedSampler(dataset, 1, 0)",
        "loss": "x = points[rank::2][x]\nloss = F.cross_entropy(model(x + torch.randn_like(x)), y)",
    }
    result = check(write(tmp_path, **parts), steps=None)
    assert "same_noise" in [one.kind for one in result.warnings], repr(result)
