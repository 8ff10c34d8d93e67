"""The text of advise's patches, for the ways in which scripts build their models."""

import ast
import subprocess
import textwrap

import pytest

from compile_cookbook.advise.plans import Plan, Script
from compile_cookbook.advise.source import CannotEdit
from compile_cookbook.core.formats.advice import Candidate
from compile_cookbook.core.placements import (
    Blocks,
    CompileSites,
    DdpUse,
    OptimizerUse,
    OwnCompile,
    Site,
    Target,
)
from compile_cookbook.core.stacks import Stack

BLOCKS = (Blocks("model.layers", "Block", 4),)


@pytest.fixture
def patched(tmp_path, monkeypatch):
    """Return the text that `patch -p0` makes of a script, whose calls are found by their names."""
    monkeypatch.chdir(tmp_path)

    def run(source, *plan, stack=Stack.DDP, name="model", backend="inductor", encoding="utf-8"):
        data = textwrap.dedent(source).lstrip("\n").encode(encoding)
        (path := tmp_path / "train.py").write_bytes(data)

        def sites(*endings):
            calls = (node for node in ast.walk(ast.parse(data)) if isinstance(node, ast.Call))
            found = (call for call in calls if ast.unparse(call.func).endswith(endings))
            spans = sorted((c.lineno, c.col_offset, c.end_lineno, c.end_col_offset) for c in found)
            return [Site(str(path), span) for span in spans]

        def first(*endings):
            return next(iter(sites(*endings)), None)

        found = CompileSites(
            (Target(first("Net", "build"), name, "Net", BLOCKS, has_sdpa=True),),
            tuple(OwnCompile(site, True) for site in sites("compile")),
            wrappers=(DdpUse(first("DDP"), 2**25, 25 * 2**20, False),),
            optimizers=(OptimizerUse(first("AdamW", "make"), "AdamW", False, True, first("step")),),
            during_backward=tuple(sites("backward")),
            during_step=tuple(sites("step", "train")),
            files=(str(path),),
        )
        placement, *changes = map(Candidate, plan)
        patch = Script(found, stack, backend).patch(Plan(placement, tuple(changes)))
        command = ["patch", "--binary", "-p0"]
        subprocess.run(command, input=patch.diff.encode(encoding), check=True, capture_output=True)
        assert ((str(path), path.read_bytes()),) == patch.files
        ast.parse(path.read_bytes())
        return path.read_bytes().decode(encoding)

    return run


def test_compile_goes_where_the_model_is_built_and_not_where_it_is_wrapped(patched):
    source = "model = Net()\nif distributed:\n    model = DDP(model)\n"
    assert patched(source, "model").startswith("model = Net()\nmodel.compile()\nif distributed:")


@pytest.mark.parametrize(
    "building",
    [
        "with fabric.init_module():\n    model = Net()\n",
        "if new:\n    model = Net()\nelse:\n    model = load()\n",
        "if a:\n    model = load()\nelif b:\n    model = Net()\nelse:\n    raise ValueError\n",
        "if new: model = Net()\nelse: model = load()\n",
        "seed(); model = Net()\n",
    ],
)
def test_it_follows_every_way_of_building_the_model(patched, building):
    assert patched(f"{building}train(model)\n", "model") == (
        f"{building}model.compile()\ntrain(model)\n"
    )


@pytest.mark.parametrize(
    "source",
    [
        "if __name__ == '__main__':\n    model = Net()\n    train(model)\n",
        "with tracker:\n    model = Net()\n    train(model)\n",
        "with device:\n    model = Net()\n    model = DDP(model)\ntrain(model)\n",
        "if wanted:\n    model = Net()\nelse:\n    other = 1\n",
        "if wanted:\n    model = Net()\nelse:\n    model = None\n",
        "if a:\n    model = Net()\nelif b:\n    model = load()\nif a or b:\n    model.to(0)\n",
    ],
)
def test_it_stays_inside_a_block_that_trains_or_wraps_or_may_build_nothing(patched, source):
    assert "    model = Net()\n    model.compile()\n" in patched(source, "model")


def test_a_chain_without_an_else_counts_if_the_script_then_uses_the_model(patched):
    source = "if a:\n    model = Net()\nelif b:\n    model = load()\nmodel.to(0)\n"
    assert patched(source, "model").endswith("load()\nmodel.compile()\nmodel.to(0)\n")


def test_the_scripts_option_still_turns_compile_off(patched):
    source = "model = Net()\nif args.compile:\n    model = torch.compile(model)\n"
    assert patched(source, "model") == "model = Net()\nif args.compile:\n    model.compile()\n"
    with pytest.raises(CannotEdit, match="needs the script's own compile"):
        patched(f"{source}    save(model._orig_mod)\n", "model")


def test_two_arguments_join_a_dictionary_that_is_passed(patched):
    assert patched("DDP(model, **own or {})\n", "no-compile", "buckets", "bucket-views") == (
        'DDP(model, **{**(own or {}), "bucket_cap_mb": 4, "gradient_as_bucket_view": True})\n'
    )


@pytest.mark.parametrize("line", ["if self.optimizer:", "self.optimizer = new()\n    with timer:"])
def test_a_step_whose_optimizer_may_change_is_compiled_where_it_is_called(patched, line):
    source = f"import torch\nfor x in batches:\n    {line}\n        self.optimizer.step()\n"
    text = patched(source, "no-compile", "compiled-optimizer")
    assert text.endswith("        torch.compile(self.optimizer.step)()\n")


def test_a_model_without_a_name_gets_one(patched):
    assert patched("wrapped = DDP(Net(4).to(0))\n", "model", name="") == (
        "plain_model = Net(4)\nplain_model.compile()\nwrapped = DDP(plain_model.to(0))\n"
    )


def test_blocks_are_found_by_their_class_if_an_option_chooses_the_model(patched):
    assert "for block in model.layers:" in patched("model = Net()\n", "blocks")
    chosen = patched("model = build(args.model)\n", "blocks")
    assert "model.layers" not in chosen and 'type(submodule).__name__ == "Block"' in chosen


@pytest.mark.parametrize(
    ("backend", "argument"), [("aot_eager", ""), ("eager", ""), ("openxla", 'backend="openxla"')]
)
def test_only_a_real_backend_is_named(patched, backend, argument):
    assert patched("model = Net()\n", "model", backend=backend).endswith(f"compile({argument})\n")


@pytest.mark.parametrize(
    ("own", "left"),
    [
        ("if fast:\n    model = torch.compile(model)\n", ""),
        ("if fast:\n    model = torch.compile(model)\n    ema = torch.compile(ema)\n", ""),
        ("for layer in model.layers:\n    layer.compile()\n", ""),
        ("wrapped = DDP(torch.compile(model, mode='x'))\n", "wrapped = DDP(model)\n"),
    ],
)
def test_the_scripts_own_compile_is_taken_out(patched, own, left):
    assert patched(f"model = Net()\n{own}", "model") == f"model = Net()\nmodel.compile()\n{left}"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("AdamW(p)", "AdamW(p, fused=True)"),
        ("AdamW(p, foreach=True)", "AdamW(p, fused=True)"),
        ("AdamW(p, fused=False)", "AdamW(p, fused=True)"),
        ("AdamW(p, **extra)", 'AdamW(p, **{**extra, "fused": True})'),
        ("AdamW(\n  p,\n  lr=1,  # é\n)", "AdamW(\n  p,\n  lr=1,\n  fused=True,  # é\n)"),
        ("AdamW((q for q in p), lr=(1))", "AdamW((q for q in p), lr=(1), fused=True)"),
        ("AdamW(q for q in p)", "AdamW((q for q in p), fused=True)"),
    ],
)
def test_a_fused_optimizer(patched, before, after):
    assert patched(f"é = {before}\n", "no-compile", "fused") == f"é = {after}\n"


def test_an_optimizer_whose_class_is_chosen_at_run_time_is_left_alone(patched):
    with pytest.raises(CannotEdit, match="try fused=True there"):
        patched("optimizer = make(p)\n", "no-compile", "fused")


@pytest.mark.parametrize(
    ("stack", "before", "added"),
    [
        (Stack.DDP, "DDP(model)", "DDP(model, bucket_cap_mb=4)"),
        (Stack.LIGHTNING, "DDPStrategy()", "DDPStrategy(bucket_cap_mb=4)"),
        (Stack.TRAINER, "TrainingArguments('a')", "TrainingArguments('a', ddp_bucket_cap_mb=4)"),
        (
            Stack.ACCELERATE,
            "Accelerator(kwargs_handlers=[own])",
            "[own, DistributedDataParallelKwargs(bucket_cap_mb=4)]",
        ),
    ],
)
def test_buckets_go_through_the_frameworks_switch(patched, stack, before, added):
    assert added in patched(f"import os\nx = {before}\n", "no-compile", "buckets", stack=stack)


def test_trainers_own_switch(patched):
    source = "arguments = TrainingArguments('out')\n"
    assert "('out', torch_compile=True)" in patched(source, "framework", stack=Stack.TRAINER)


def test_the_loss_and_the_step_are_compiled_once_before_the_loop(patched):
    source = """
        from torch import nn
        model = Net()
        # Train.
        for x, y in batches:
            loss = criterion(model(x), y)
            loss.backward()
            optimizer.step()
    """
    assert patched(source, "model", "loss", "compiled-optimizer").splitlines() == [
        "from torch import nn",
        "import torch",
        "model = Net()",
        "model.compile()",
        "compiled_loss = torch.compile(criterion)",
        "compiled_step = torch.compile(optimizer.step)",
        "# Train.",
        "for x, y in batches:",
        "    loss = compiled_loss(model(x), y)",
        "    loss.backward()",
        "    compiled_step()",
    ]


@pytest.mark.parametrize(
    ("source", "ending", "encoding"),
    [
        ("x = 1\r\nmodel = Net()\r\n", "model.compile()\r\n", "utf-8"),
        ("model = Net()", "\nmodel.compile()\n", "utf-8"),
        ("# coding: latin-1\né = model = Net('é')\n", "model.compile()\n", "latin-1"),
    ],
)
def test_line_endings_and_encodings_are_kept(patched, source, ending, encoding):
    assert patched(source, "model", encoding=encoding) == source + ending


def test_attention_is_changed_only_in_the_branch_that_ran(patched):
    source = "if large:\n    model = Net()\nelse:\n    model = Other()\n"
    assert patched(source, "model", "attention").splitlines()[1:] == [
        "    model = Net()",
        '    model.set_attn_implementation("eager")',
        "else:",
        "    model = Other()",
        "model.compile()",
    ]


def test_a_scripts_own_choice_of_attention_is_not_overruled(patched):
    with pytest.raises(CannotEdit, match="chooses attn_implementation itself"):
        patched("model = Net(attn_implementation=args.attention)\n", "model", "attention")
