"""Each integration page can fail: its own cells, with one mistake that its framework allows."""

import pytest

from compile_cookbook.core.formats.results import Note
from pages import first_check

pytestmark = pytest.mark.slow

# These start the ranks as torchrun would. test_hosted.py takes failures through each launcher.
NO_SCRIPT = ("start=as_a_script", "start=None")


def found(result):
    assert result.verdict == "mismatch", repr(result)
    return result.culprit.step, result.culprit.rank, result.culprit.kind


def test_torchrun_script_that_bypasses_the_wrapper(tmp_path):
    result = first_check("torchrun", tmp_path, [("model(points)", "model.module(points)")])
    assert found(result) == (1, 0, "gradient")
    assert "replicas differ" in result.reason


def test_lightning_sampler_that_gives_every_rank_the_first_share(tmp_path):
    result = first_check(
        "lightning", tmp_path, [("shuffle=False", "rank=0, shuffle=False"), NO_SCRIPT]
    )
    assert found(result)[0] == 1
    assert result.ranks[0].losses == result.ranks[1].losses


def test_fabric_backward_that_never_synchronises(tmp_path):
    loop = "    for inputs, targets in loader:"
    unsynced = f"    held = fabric.no_backward_sync(model)\n    held.__enter__()\n{loop}"
    result = first_check("fabric", tmp_path, [(loop, unsynced), NO_SCRIPT])
    assert found(result) == (1, 0, "gradient")
    assert "replicas differ" in result.reason


def test_accelerate_accumulation_without_its_own_backward(tmp_path):
    result = first_check(
        "accelerate", tmp_path, [("accelerator.backward(loss)", "loss.backward()")]
    )
    assert found(result) == (1, 0, "gradient")
    assert result.culprit.scale == pytest.approx(2)


def test_trainer_with_its_default_schedule_is_no_mistake(tmp_path):
    result = first_check("hf_trainer", tmp_path, [('lr_scheduler_type="constant",', "")])
    assert result.verdict == "pass", repr(result)
    assert Note.SCHEDULE_FOLLOWED in result.note_kinds


def test_trainer_that_clips_to_another_norm(tmp_path):
    result = first_check(
        "hf_trainer", tmp_path, [("tf32=False,", "tf32=False, max_grad_norm=0.1,")]
    )
    assert found(result)[:2] == (1, 0)
    assert result.without_compile_too


def test_deepspeed_with_its_default_clipping(tmp_path):
    changes = [('"gradient_clipping": 0,', ""), ("start=start", "start=None")]
    result = first_check("deepspeed", tmp_path, changes)
    assert found(result)[1:] == (0, "update")
    assert result.without_compile_too


def test_megatron_with_no_one_reducing_the_input_gradient(tmp_path):
    changes = [
        ("if layer.disable_grad_reduce:", "if False:"),
        ("start=with_torchrun", "start=None"),
    ]
    assert found(first_check("megatron", tmp_path, changes)) == (1, 0, "gradient")
