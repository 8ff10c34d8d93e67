"""A script is started again on the files that it saved, and what it did not restore is named."""

import pytest
import torch

from compile_cookbook import UsageError
from loader_scripts import STEP, write
from user_scripts import check

pytestmark = pytest.mark.slow

PARTS = {
    "setup": """
        average = {name: p.detach().clone() for name, p in net.named_parameters()}
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 8)
        scaler = torch.amp.GradScaler("cpu")
        held = {"weights": net, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
        if os.path.exists("last.pt") and "--fresh" not in sys.argv or "--load" in sys.argv:
            saved = torch.load("last.pt")
            for name in held.keys() - sys.argv:
                held[name].load_state_dict(saved["wrong" if "--typo" in sys.argv else name])
            average = average if "average" in sys.argv else saved["average"]
            first = 0 if "position" in sys.argv else saved["epoch"]
    """,
    "update": """
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
        for name, p in net.named_parameters():
            average[name].lerp_(p.detach(), 0.1)
    """,
    "epoch_end": """
        if rank == 0:
            state = {name: one.state_dict() for name, one in held.items()}
            torch.save({**state, "average": average, "epoch": epoch + 1}, "last.pt")
        dist.barrier()
    """,
}


@pytest.fixture
def resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args, parts=None, **options):
        result = check(write(tmp_path, **PARTS | (parts or {})), args, steps=None, **options)
        print(repr(result))
        assert result.verdict == "pass" and not (tmp_path / "last.pt").exists()
        (line,) = (one for one in result.checklist if one.question == "resumes_correctly")
        return line, result

    return run


def test_a_whole_checkpoint_resumes(resume):
    line, result = resume()
    assert line.status == "ok" and not result.warnings
    assert all(word in line.text for word in ("optimizer", "EMA", "scaler", "loss was the same"))


@pytest.mark.parametrize(
    ("left_out", "named"),
    [
        (["weights"], ["the weights ("]),
        (["optimizer", "scaler"], ["optimizer's state", "gradient scaler"]),
        (["schedule", "average"], ["StepLR scheduler", "EMA"]),
    ],
)
def test_what_was_not_restored_is_named(resume, left_out, named):
    _, result = resume(*left_out)
    (found,) = result.warnings
    every = ["the weights (", "optimizer's state", "gradient scaler", "StepLR scheduler", "EMA"]
    assert {words for words in every if words in found.message} == set(named)


def test_another_position_in_the_data_is_only_a_note(resume):
    line, result = resume("position")
    assert line.status == "ok" and "resumes_elsewhere" in result.note_kinds


def test_a_script_that_freezes_the_garbage_collector(resume):
    line, _ = resume(
        "optimizer", parts={"new_epoch": "sampler.set_epoch(epoch); __import__('gc').freeze()"}
    )
    assert line.status == "warning" and "optimizer's state" in line.text


def test_fsdp1_saves_its_optimizer_under_emulated_cuda(resume):
    parts = {
        "wrap": """
            from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
            net.compile(backend="eager")
            model = FSDP(net, use_orig_params=True, device_id=rank)
        """,
        "setup": """
            if os.path.exists("last.pt"):
                weights, state = torch.load("last.pt")
                model.load_state_dict(weights)
                optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, state))
                first = 1
        """,
        "update": STEP,
        "epoch_end": """
            saved = model.state_dict(), FSDP.optim_state_dict(model, optimizer)
            if rank == 0:
                torch.save(saved, "last.pt")
            dist.barrier()
        """,
    }
    line, _ = resume(parts=parts, device="cpu")
    assert line.status == "ok" and "optimizer's state" in line.text


LIGHTNING = """
import sys, lightning as L, torch
from lightning.pytorch.callbacks import ModelCheckpoint

class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.compile(torch.nn.Linear(16, 16), backend="eager")

    def training_step(self, batch, index):
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

torch.manual_seed(0)
saving = ModelCheckpoint(".", "last", enable_version_counter=False)
trainer = L.Trainer(accelerator="cpu", devices=1, max_epochs=2, logger=False, callbacks=saving)
loader = torch.utils.data.DataLoader(torch.randn(24, 16), batch_size=8)
trainer.fit(Regression(), loader, ckpt_path=sys.argv[1] if sys.argv[1:] else None)
"""


def test_lightning_resumes_from_the_file_that_it_wrote_through_a_buffer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "train.py").write_text(LIGHTNING)
    result = check(path, world_size=1, steps=None, resume="last.ckpt")
    (line,) = (one for one in result.checklist if one.question == "resumes_correctly")
    assert line.status == "ok" and "optimizer's state" in line.text, repr(result)


def test_a_script_that_needs_arguments_to_resume(resume):
    line, _ = resume("--fresh")
    assert line.status == "skipped" and "--resume" in line.text
    assert resume("--fresh", resume="--load")[0].status == "ok"


def test_an_average_that_is_a_new_tensor_in_each_step(resume):
    update = PARTS["update"].replace(".lerp_(", " = average[name].lerp(")
    assert resume(parts={"update": update})[0].status == "ok"
    assert "EMA" in resume("average", parts={"update": update})[0].text


def test_a_script_that_reads_its_data_and_refuses_to_overwrite_its_files(resume, tmp_path):
    torch.save(torch.ones(2), tmp_path / "data.pt")
    guard = "torch.load('data.pt')\nassert not os.path.exists('last.pt')"
    line, result = resume(parts={"dataset": guard})
    assert line.status == "skipped" and not result.warnings


def test_a_load_that_raises(resume):
    _, result = resume("--typo")
    assert [one.kind for one in result.warnings] == ["resume_fails"]
    assert "KeyError" in result.warnings[0].message


def test_the_files_are_handed_on_without_an_overlay_too(resume, monkeypatch):
    from compile_cookbook.sandbox.protection import Sandbox

    new_layer = Sandbox.new_layer

    def without_overlay(sandbox, *args):
        sandbox._tries_overlay = False
        return new_layer(sandbox, *args)

    monkeypatch.setattr(Sandbox, "new_layer", without_overlay)
    line, result = resume()
    assert (line.status, result.files.protection) == ("ok", "landlock")


@pytest.mark.parametrize("options", [{"resume": "'open"}, {"resume": "--load", "quick": True}])
def test_a_resume_option_that_cannot_work_is_refused(resume, options):
    with pytest.raises(UsageError, match="--resume"):
        resume(**options)
