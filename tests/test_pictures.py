"""The pictures show what a run recorded, and stay legible whatever it recorded."""

import math
import re
from dataclasses import replace
from pathlib import Path
from traceback import FrameSummary
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from compile_cookbook import Result
from compile_cookbook.core.errors import UsageError
from compile_cookbook.core.formats.outline import Box, Mesh, PipelinePass
from compile_cookbook.core.formats.results import Bucket, GraphBreak, RankFacts
from compile_cookbook.instrument.model.adapters import local_parameters
from compile_cookbook.instrument.model.outline import outline
from compile_cookbook.report.pictures import KINDS, Pictures, buckets, mesh, nesting, nesting_svg
from compile_cookbook.report.pictures.drawing import width_of
from compile_cookbook.report.pictures.schedule import lay_out
from compile_cookbook.workloads import small_transformer
from compile_cookbook.workloads.transformer import Attention, Transformer
from training import check, tiny

OLD = Result.load(Path(__file__).with_name("data") / "schema1.json")
AWKWARD = '<b>$x$ & "' + "long" * 40


def result(*ranks, **fields):
    fields = {"world_size": len(ranks), "command": None, "arguments": None, **fields}
    return replace(OLD, ranks=[replace(facts, losses=[1.0]) for facts in ranks], **fields)


def boxes_of(model, compiled=lambda name: False, breaks=None):
    parameters = local_parameters(model)
    return outline([model], parameters, set(filter(compiled, parameters)), breaks or {})


def sketch(box):
    """Write a box on one line. `*` is compiled, `~` is partly compiled and `!` is a graph break."""
    count = f"{box.count} × " if box.count > 1 else ""
    marks = {"all": "*", "part": "~", "none": ""}[box.compiled] + "!" * box.breaks
    inside = f"[{' | '.join(map(sketch, box.children))}]" if box.children else ""
    return f"{count}{box.title}{marks}{inside}"


def model(depth=4):
    return Transformer(8, depth, 2, 0.0, tied=False)


def assert_fits(html):
    """Every SVG is well formed and described, and has all its text and boxes inside it."""
    found = re.findall("<svg.*?</svg>", html, flags=re.DOTALL)
    assert found and "$" not in re.sub(r'aria-label="[^"]*"|<t?span>\$</t?span>', "", html)
    for svg in map(ElementTree.fromstring, found):
        _, _, width, height = map(float, svg.get("viewBox").split())
        # The tallest picture is a schedule of eight ranks, continued over four bands.
        assert svg.get("aria-label") and height < 1500
        for box in svg.iter("rect"):
            x, y, across, down = (float(box.get(key)) for key in ("x", "y", "width", "height"))
            assert 0 <= x < x + across <= width and 0 <= y < y + down <= height
        for group in svg.iter():
            for text in group.findall("text"):
                size = width_of("".join(text.itertext()), float(group.get("font-size")))
                before = {"start": 0, "middle": 0.5, "end": 1}[text.get("text-anchor")] * size
                assert -2 <= float(text.get("x")) - before <= width + 2 - size


def test_only_compiled_blocks_are_shaded():
    plain = model()
    for block in plain.blocks:
        block.compile()
    (box,) = boxes_of(plain, lambda name: name.startswith("blocks."))
    assert sketch(box) == "Transformer[tokens, positions | 4 × Block.compile()* | norm, head]"


def test_a_parent_of_compiled_modules_is_not_shaded():
    layers = nn.Sequential(*(torch.compile(checkpoint_wrapper(nn.Linear(2, 2))) for _ in range(3)))
    (box,) = boxes_of(layers, lambda name: True)
    assert sketch(box) == "Sequential[3 × torch.compile(...)*[CheckpointWrapper*[Linear*]]]"


def test_a_compiled_step_shades_the_model_and_not_its_wrapper():
    (box,) = boxes_of(checkpoint_wrapper(model()), lambda name: True)
    inside = "tokens, positions* | 4 × Block* | norm, head*"
    assert sketch(box) == f"CheckpointWrapper[Transformer*[{inside}]]"


def test_a_model_is_opened_as_deep_as_something_differs():
    (box,) = boxes_of(torch.compile(model(2)), lambda name: ".mlp." in name)
    block = "2 × Block~[attention_norm, attention, mlp_norm | mlp*]"
    inside = f"tokens, positions | {block} | norm, head"
    assert sketch(box) == f"torch.compile(...)~[Transformer~[{inside}]]"


def test_compile_that_never_ran_is_dashed():
    svg = nesting_svg(result(RankFacts(outline=boxes_of(torch.compile(model())))))
    assert svg.count("stroke-dasharray") == 1 and "nothing ran compiled" in svg


def test_each_break_is_counted_once():
    def frame(function):
        code = function.__code__
        return FrameSummary(code.co_filename, code.co_firstlineno + 1, code.co_name)

    elsewhere = FrameSummary("hook.py", 1, "hook")
    stack = [frame(Transformer.forward), frame(Attention.forward), elsewhere]
    breaks = {GraphBreak("item", "a"): stack, GraphBreak("hook", "b"): [elsewhere]}
    plain = model(3)
    plain.blocks[2] = checkpoint_wrapper(plain.blocks[2])
    boxes = boxes_of(plain, lambda name: True, breaks)
    assert [(box.title, box.breaks) for box in nesting.walk(boxes) if box.breaks] == [
        ("attention", 1)
    ]
    facts = RankFacts(outline=boxes, breaks=list(breaks), compiled_share=1.0)
    assert "1 more graph break" in nesting.draw(result(facts)).notes[0]


def test_a_large_irregular_model_makes_few_boxes():
    layers = nn.ModuleList(nn.Linear(1, 1) for _ in range(1500))
    for layer in layers[::2]:
        layer.compile()
    (box,) = boxes_of(layers, lambda name: int(name.partition(".")[0]) % 2 == 0)
    assert len(box.children) == 10 and box.children[-2].title == "1491 more modules"


def test_ranks_with_uneven_shares_are_drawn_once():
    ranks = [RankFacts(outline=[Box("Net", held_share=share)]) for share in (0.6, 0.4)]
    assert nesting.draw(result(*ranks)).description == "Net (each rank holds 40% to 60%)."


def pieces(*names):
    """Make buckets from the names of their layers, which are given in forward order."""
    return [
        Bucket(index, 2**20, [f"{name}.weight" for name in reversed(layers)])
        for index, layers in enumerate(reversed(names))
    ]


@pytest.mark.parametrize(
    ("split", "early"), [(["ab", "cd", "ef"], 2), (["a", "bcde", "f"], 2), (["abc", "def"], 1)]
)
def test_an_all_reduce_waits_for_the_last_piece_that_it_needs(split, early):
    facts = RankFacts(splits=[pieces(*split)], ddp_buckets=pieces("ab", "cd", "ef"))
    assert f"{early} of them can start before" in buckets.draw(result(facts)).description


def test_one_graph_holds_back_every_all_reduce():
    facts = RankFacts(graphs=1, compiled_share=1.0, ddp_buckets=pieces("ab", "cd"))
    drawn = buckets.draw(result(facts))
    assert "One piece: 2.0 MiB" in drawn.svg and "No all-reduce can start" in drawn.notes[0]
    # With eager layers between the graphs, the run does not tell when each bucket is ready.
    drawn = buckets.draw(result(replace(facts, compiled_share=0.9)))
    assert "<path" not in drawn.svg and "does not show" in drawn.notes[0]


def test_the_mesh_says_which_ranks_share_a_batch():
    facts = RankFacts(device_mesh=Mesh(["dp", "tp"], [2, 2], [0, 1, 2, 3]), held_share=0.25)
    recipe = result(*[facts] * 4, tp_size=2)
    assert "Batch 1 goes to ranks 2 and 3." in mesh.draw(recipe).description
    assert "batch" not in mesh.draw(replace(recipe, command=["train.py"])).svg.lower()


def passes(stage, order):
    kinds = {"F": "forward", "B": "backward", "I": "backward_input", "W": "backward_weight"}
    return tuple(PipelinePass(kinds[one[0]], stage, int(one[1:])) for one in order.split())


def test_a_pass_waits_for_the_neighbouring_stage():
    rows = lay_out([passes(0, "F0 F1 B0 B1"), passes(1, "F0 I0 W0 F1 I1 W1")])
    assert [[slot.start for slot in row] for row in rows] == [[0, 1, 3, 6], [1, 2, 3, 4, 5, 6]]


def test_orders_that_contradict_each_other_are_still_laid_out():
    rows = lay_out([passes(0, "B0 F0"), passes(1, "F0 B0")])
    assert list(map(len, rows)) == [2, 2]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [[1], [8], [2, 4], [2, 2, 2], [4, 2, 4, 4]], ids=str)
def test_awkward_names_and_large_runs_stay_inside_the_picture(kind, shape):
    world, box = math.prod(shape), Box(AWKWARD, 3, "all", True, True, 0.5, breaks=12)
    for _ in range(14):
        box = Box(AWKWARD, children=[box])
    layers = [[f"{AWKWARD}{number}"] for number in range(40)]
    order = " ".join(f"{direction}{number}" for direction in "FB" for number in range(6 * shape[0]))
    facts = RankFacts(
        outline=[box],
        breaks=[GraphBreak("", "")] * 12,
        splits=[pieces(*layers)],
        ddp_buckets=pieces(*layers),
        device_mesh=Mesh([AWKWARD] * len(shape), shape, list(range(world))),
    )
    ranks = [replace(facts, pipeline_passes=list(passes(rank % 2, order))) for rank in range(world)]
    html = Pictures([result(*ranks)], kind)._repr_html_()
    assert "<b>$" not in html
    assert_fits(html)


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_without_data_gets_a_sentence(kind):
    pictures = Pictures([replace(OLD, ranks=[]), result(RankFacts())], kind)
    html = pictures._repr_html_()
    assert html.count("This run recorded no") == html.count("<figure") == 2 and "<svg" not in html
    assert OLD.name in repr(pictures) and nesting_svg(OLD) == ""


def test_an_unknown_kind_lists_the_known_ones():
    with pytest.raises(UsageError, match="nesting, buckets, mesh, schedule"):
        Pictures([OLD], "graph")


SMALL = {"model": small_transformer(), "steps": 2, "backend": "eager"}


def in_place_then_wrap(plain, job):
    plain.compile(backend=job.backend)
    return DDP(plain, bucket_cap_mb=1)


def wrap_then_compile(plain, job):
    return torch.compile(DDP(plain), backend=job.backend)


def shard_blocks(plain, job):
    ranks = init_device_mesh("cpu", (job.world_size,), mesh_dim_names=("dp",))
    for block in plain.blocks:
        block.compile(backend=job.backend)
        fully_shard(block, mesh=ranks)
    return fully_shard(plain, mesh=ranks)


@pytest.mark.slow
def test_ddp_around_a_compiled_model(tmp_path):
    (tmp_path / "result.json").write_text(
        check(prepare=in_place_then_wrap, settings=SMALL).to_json()
    )
    found = Result.load(tmp_path / "result.json")
    (box,) = found.ranks[0].outline
    assert sketch(box).startswith("DistributedDataParallel[Transformer.compile()*[")
    drawn = buckets.draw(found)
    assert "4 pieces" in drawn.description and not drawn.notes
    assert_fits(drawn.svg + nesting_svg(found))


@pytest.mark.slow
def test_the_breaks_in_ddps_forward_are_on_its_box():
    facts = check(prepare=wrap_then_compile, settings=SMALL).ranks[0]
    (wrapper,) = facts.outline[0].children
    assert wrapper.title == "DistributedDataParallel" and wrapper.breaks == len(facts.breaks) > 0


@pytest.mark.slow
def test_fsdp2_with_compiled_blocks():
    facts = check(prepare=shard_blocks, settings=SMALL).ranks[0]
    (box,) = facts.outline
    assert sketch(box) == "Transformer[tokens, positions | 4 × Block.compile()* | norm, head]"
    assert box.held_share == 0.5 and box.fully_shard and box.children[1].fully_shard
    assert facts.device_mesh == Mesh(["dp"], [2], [0, 1])


class Skip(nn.Module):
    def forward(self, x):
        return x


def pipeline(job):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    dist.init_process_group(job.dist_backend, timeout=job.timeout)
    plain = job.model()
    for name in ("first", "middle") if job.rank else ("second", "last"):
        setattr(plain, name, Skip())
    plain.compile(backend=job.backend)
    stage = PipelineStage(plain, job.rank, 2, job.device)
    schedule = Schedule1F1B(stage, job.accumulate, loss_fn=job.loss)
    optimizer = job.optimizer(plain.parameters())
    for inputs, targets in job.whole_batches():
        losses = []
        if job.rank:
            schedule.step(target=targets, losses=losses)
        else:
            schedule.step(inputs)
        optimizer.step()
        job.record(plain, torch.stack(losses).mean() if losses else None)
        optimizer.zero_grad()
    dist.destroy_process_group()


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle = nn.Linear(16, 32), nn.GELU()
        self.second, self.last = nn.Linear(32, 32), nn.Linear(32, 4)

    def forward(self, x):
        return self.last(self.second(self.middle(self.first(x))))


@pytest.mark.slow
def test_a_pipeline_records_its_last_step_and_its_stages():
    settings = {"pp_size": 2, "accumulate": 3, "steps": 2, "model": tiny(Chain)}
    found = check(pipeline, settings=settings)
    assert found.verdict == "pass" and not any(facts.breaks for facts in found.ranks), repr(found)
    assert [tuple(facts.pipeline_passes) for facts in found.ranks] == [
        passes(0, "F0 F1 B0 F2 B1 B2"),
        passes(1, "F0 B0 F1 B1 F2 B2"),
    ]
    assert "Stage 1, on rank 1" in nesting_svg(found)
    assert_fits(Pictures([found], "schedule")._repr_html_())
