"""advise: its printed change, applied to the script, makes `check` pass."""

import json
import re
import subprocess

import pytest

from compile_cookbook.advise.run import advise
from compile_cookbook.commands import check as command
from compile_cookbook.core.formats.advice import Row, choose
from compile_cookbook.script.request import ScriptRequest
from snippets import example
from user_scripts import check, write

BLOCKS = {
    "layers": """
        class Block(nn.Linear):
            def forward(self, x):
                return x + super().forward(x).tanh()
        self.body = nn.Sequential(nn.Linear(32, 32), *(Block(32, 32) for _ in range(3)))
    """,
    "forward": "x = self.body(x)",
}
FSDP2 = """
    from torch.distributed.fsdp import fully_shard
    for module in [*net.body[1:], net]:
        fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    model = net
"""


def advice_for(path, **options):
    request = ScriptRequest.of(path, [], world_size=2, steps=2, backend="eager", **options)
    return advise(request)


def follow(advice, path):
    """As a reader would, from the printed text."""
    (patch,) = re.findall(r"^--- .*?\n(?=\n)", repr(advice), re.DOTALL | re.MULTILINE)
    subprocess.run(["patch", "-p0"], input=patch, text=True, check=True, capture_output=True)
    result = check(path, steps=2)
    assert result.verdict == "pass" and not result.warnings, repr(result)
    return result


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_ddp_with_files_of_its_own(tmp_path):
    loop = """
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        open("kept.txt", "w").write("overwritten"), open("new.txt", "w").close()
    """
    path = write(tmp_path, **BLOCKS, wrap="if rank >= 0: model = DDP(net)", loop=loop, steps="30")
    (tmp_path / "kept.txt").write_text("mine")
    source = path.read_text()
    advice = advice_for(path, out=tmp_path / "out")
    assert (advice.stack, advice.blocks) == ("DDP", "3 × Block")
    assert [(r.verdict, r.prefixed_keys) for r in advice.orders] == [
        ("pass", p) for p in (False, False, True, True)
    ]
    assert all(len(row.ratios) == 13 and row.first_step and row.peak_bytes for row in advice.orders)
    assert (path.read_text(), (tmp_path / "kept.txt").read_text()) == (source, "mine")
    assert not (tmp_path / "new.txt").exists()
    stored = json.loads((tmp_path / "out/advise.train.py.json").read_text())
    assert stored["advised"] == advice.advised
    assert "<pre" in (tmp_path / "out/advise.train.py.html").read_text()
    for row, result in zip(advice.orders, advice.results, strict=True):
        path.write_text(source)
        advice.advised = row.name
        assert follow(advice, path).ranks[0].nesting == result.ranks[0].nesting


@pytest.mark.slow
def test_fsdp2_gets_its_blocks_from_check_and_from_advise(tmp_path):
    path = write(tmp_path, **BLOCKS, wrap=FSDP2, steps="6")
    result = check(path, steps=2)
    assert result.verdict == "not_compiled"
    assert "for block in list(model.body)[1:4]: block.compile()" in result.fix
    advice = advice_for(path)
    assert (advice.stack, advice.advised) == ("FSDP2", "each block, in place")
    assert "ends before 16 optimizer steps" in repr(advice) and "is not known" in repr(advice)
    follow(advice, path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stack"),
    [
        ("tensor_parallel", "tensor parallelism"),
        ("lightning", "Lightning"),
        ("accelerate", "Accelerate"),
    ],
)
def test_a_stacks_example_with_its_compile_taken_out(name, stack, tmp_path):
    source, count = re.subn(r"(?m)^( +)[\w.]+\.compile\(.*", r"\1pass", example(name).read_text())
    assert count == 1
    (path := tmp_path / "train.py").write_text(source)
    advice = advice_for(path, device="cpu")
    assert (advice.stack, advice.advised) == (stack, "the model, in place"), repr(advice)
    assert not any(row.seconds or row.first_step or row.peak_bytes for row in advice.orders)
    assert "Nothing was timed" in repr(advice)
    follow(advice, path)


@pytest.mark.slow
def test_no_order_is_advised_that_does_not_pass(tmp_path):
    forward = "x = x * (1 + torch.compiler.is_compiling())"
    path = write(
        tmp_path,
        forward=forward,
        wrap="net.compile(backend='eager')\nmodel = (lambda: DDP(net))()",
        steps="3",
    )
    advice = advice_for(path, device="cpu")
    assert [(row.name, row.verdict) for row in advice.orders] == [
        ("as written", "mismatch"),
        ("the model, in place", "mismatch"),
    ]
    assert advice.advised is None and "---" not in repr(advice)
    assert command._status(advice, refused=()) == (1, False)


@pytest.mark.slow
def test_a_script_that_fails_without_compile_gets_checks_report(tmp_path):
    result = advice_for(write(tmp_path, wrap="raise KeyError('no such data set')"))
    assert result.verdict == "error" and "no such data set" in result.reason


def timed(*seconds, name="order", first_step=11.0):
    return Row(
        name, "pass", first_step=first_step, seconds=[*seconds], eager_seconds=[1.0] * len(seconds)
    )


@pytest.mark.parametrize(
    ("row", "gain", "steps"),
    [
        (timed(*[0.75] * 10), "faster", 41),
        (timed(*[1.25] * 10), "slower", None),
        (timed(*[0.9, 1.1] * 5), "within the noise", None),
        (timed(*[0.9] * 8, 1.1, 1.1), "within the noise", None),
        (timed(*[0.5] * 5), "not timed", None),
    ],
)
def test_when_compiling_pays(row, gain, steps):
    assert (row.gain, row.pays_after(Row("eager", first_step=1.0))) == (gain, steps)


def test_the_recipe_stands_unless_another_order_is_clearly_faster():
    recipe, level = timed(*[0.8, 0.9] * 5), timed(*[0.75, 0.85] * 5)
    faster, wrong = timed(*[0.7] * 10), timed(*[0.1] * 10)
    wrong.verdict = "mismatch"
    assert choose([recipe, level, wrong]) is recipe
    assert choose([recipe, faster]) is faster
