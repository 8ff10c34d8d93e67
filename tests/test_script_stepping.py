"""Following a script's optimizer steps when they are many, uneven, or do not return."""

import re

import pytest

from user_scripts import check, write

STEP = "loss_of(model).backward()\noptimizer.step()\noptimizer.zero_grad()\n"
SKEWED = "x = x * (1.01 if torch.compiler.is_compiling() else 1)"

MANY_FUNCTIONS = """
helpers = [fast(eval(f"lambda x: x + {n}")) for n in range(70)]
for helper in helpers:
    helper(torch.ones(1))
model = DDP(fast(net, dynamic=False))
"""


@pytest.mark.slow
def test_a_recompile_is_seen_after_many_other_compilations(tmp_path):
    data = "x = x[: 4 if step else 8]"
    result = check(write(tmp_path, backend="eager", wrap=MANY_FUNCTIONS, data=data))
    assert [found.step for found in result.ranks[0].recompiles] == [2], repr(result)


RAISES_ONCE = """
class Fragile(torch.optim.Optimizer):
    def step(self):
        if step == 0:
            raise FloatingPointError
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.1 * parameter.grad
optimizer = Fragile(model.parameters(), {})
"""
CATCHES = """
loss_of(model).backward()
try:
    optimizer.step()
except FloatingPointError:
    continue
optimizer.zero_grad()
"""


@pytest.mark.parametrize(("forward", "verdict"), [("", "pass"), (SKEWED, "mismatch")])
def test_recording_goes_on_after_a_step_that_raised(forward, verdict, tmp_path):
    result = check(
        write(tmp_path, optimizer=RAISES_ONCE, loop=CATCHES, forward=forward), timeout=60
    )
    assert (result.verdict, result.steps) == (verdict, 3), repr(result)


EXTRA = """
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
if rank == 0:
    probe = nn.Linear(16, 1)
    extra = torch.optim.SGD(probe.parameters(), lr=0.1)
"""
TRAINS_IT = "if rank == 0:\n    probe(torch.ones(16)).backward()\n    extra.step()\n"
SENDS_ITS_GRADIENTS = """
loss_of(model).backward()
for parameter in net.parameters():
    dist.all_reduce(parameter.grad)
if rank == 0:
    optimizer.step()
for parameter in net.parameters():
    dist.broadcast(parameter.data, 0)
net.zero_grad()
"""
ONLY_ON_RANK_0 = {
    "that never steps": ({"optimizer": EXTRA}, "pass", "agree"),
    "that steps last": (
        {"optimizer": EXTRA, "loop": STEP + TRAINS_IT},
        "inconclusive",
        "some ranks",
    ),
    "that steps first": (
        {"optimizer": EXTRA, "loop": TRAINS_IT + STEP},
        "inconclusive",
        "some ranks",
    ),
    "that steps twice as often": (
        {"optimizer": EXTRA, "loop": STEP + 2 * TRAINS_IT + "time.sleep(0.2 * (rank == 0))"},
        "inconclusive",
        "some ranks",
    ),
    "and no other": (
        {"wrap": "model = fast(net)", "loop": SENDS_ITS_GRADIENTS},
        "inconclusive",
        "on every rank",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ONLY_ON_RANK_0)
def test_an_optimizer_that_only_rank_0_has_is_no_timeout(kind, tmp_path):
    parts, verdict, words = ONLY_ON_RANK_0[kind]
    result = check(write(tmp_path, **parts), timeout=90)
    assert result.verdict == verdict and words in result.reason, repr(result)


IN_BACKWARD = """
optimizers = {p: torch.optim.Adam([p]) for p in net.parameters()}
def update(p):
    dist.all_reduce(p.grad)
    optimizers[p].step()
    p.grad = None
for p in optimizers:
    p.register_post_accumulate_grad_hook(update)
"""


@pytest.mark.parametrize(("forward", "verdict"), [("", "pass"), (SKEWED, "mismatch")])
def test_the_steps_in_one_backward_pass_count_as_one(forward, verdict, tmp_path):
    parts = {"wrap": "model = fast(net)", "loop": "loss_of(model).backward()", "forward": forward}
    result = check(write(tmp_path, optimizer=IN_BACKWARD, **parts))
    assert (result.verdict, result.steps) == (verdict, 3), repr(result)


COUNTS_CALLS = """
import cProfile, runpy, sys
profile, backward = cProfile.Profile(), __import__("torch").Tensor.backward
def counting(loss):
    print("calls:", sum(entry.callcount for entry in profile.getstats()))
    profile.clear()
    profile.enable()
    backward(loss)
__import__("torch").Tensor.backward = counting
runpy.run_path({path!r})
"""


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--in-backward"]])
def test_the_work_of_a_step_grows_in_proportion_to_the_tensors(options, root, tmp_path):
    """It counts the function calls from one backward pass to the next, and times nothing."""
    script = tmp_path / "counted.py"
    script.write_text(COUNTS_CALLS.format(path=str(root / "tests/cases/many_tensors.py")))
    calls = []
    for tensors in (100, 400):
        result = check(script, [tensors, *options], world_size=1)
        assert result.verdict == "pass", repr(result)
        calls.append(int(re.findall(r"calls: (\d+)", result.logs["run2-as-written-rank0"])[2]))
    assert calls[1] < 4.5 * calls[0], calls
