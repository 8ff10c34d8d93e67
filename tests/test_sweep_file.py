"""Reading a sweep file: the ways that people save one, and the mistakes that they make in it."""

import pytest

from compile_cookbook import UsageError
from compile_cookbook.commands.sweep import grid

PLAIN = """\
# Größe
recipes:
  - ddp
  - fsdp2
parameters:
  world_size: [1, 2]
  optimize_ddp: off
"""
LABELS = [f"{r} world_size={n} optimize_ddp=False" for r in ("ddp", "fsdp2") for n in (1, 2)]


def labels(tmp_path, content):
    path = tmp_path / "grid.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [cell.label for cell in grid.read(path)]


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        PLAIN.encode("cp1252"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("  ", "\t"),
        PLAIN.replace(" ", "\N{NO-BREAK SPACE}"),
        f"---\n{PLAIN}---\n",
        PLAIN.rstrip(),
        PLAIN.replace("[1, 2]", "['1', 2.0, 02]").replace("off", "[no, 'False', 0]"),
        '{"recipes": ["ddp", "fsdp2"], "parameters": {"world_size": [1,2], "optimize_ddp": false}}',
    ],
)
def test_ordinary_ways_to_save_it(tmp_path, content):
    assert labels(tmp_path, content) == LABELS


def test_exclusions_and_several_documents(tmp_path):
    more = "exclude:\n  - {recipe: fsdp2, world_size: 1}\n---\nrecipes: fsdp1\n"
    assert labels(tmp_path, PLAIN + more) == [*LABELS[:2], LABELS[3], "fsdp1"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("- ddp", "line 1: A sweep file must be a mapping"),
        ("recipes: [ddp", "not valid YAML"),
        (b"recipes: \0", "not valid YAML"),
        ("recipes: " + "[" * 5000, "not valid YAML"),
        ("recipe: [ddp]", "Did you mean recipes?"),
        ("parameters: {steps: 1}", "`recipes` is missing"),
        ("recipes: []", "empty list"),
        ("recipes: [ddp, dpp]", "Unknown recipe 'dpp'"),
        ("recipes: [[ddp]]", "must be a single value"),
        (PLAIN + "  worldsize: 2", "line 8: Unknown parameter of ddp: 'worldsize'"),
        (PLAIN + "  world_size: 4", "line 8: world_size is given twice"),
        (PLAIN + "  steps: [1, 0]", "line 8: steps must be a whole number"),
        (PLAIN + "\tsteps: 1", "not with both"),
        (PLAIN + "  steps:", "line 8: steps must be a whole number"),
        (PLAIN + "  steps: {a: 1}", "must be a single value"),
        (PLAIN + "  backend: nccl", "dist_backend"),
        (PLAIN + "  model: brt", "Did you mean bert?"),
        (PLAIN + "time_limit: soon", "time_limit must be seconds"),
        (PLAIN + "keep_going: maybe", "keep_going must be true or false"),
        (PLAIN + "exclude: [{world_size: 3}]", "which the grid lacks"),
        (PLAIN + "exclude: [{world_size: [1, 2]}]", "no cell left"),
        ("recipes: fsdp_tp\nparameters: {world_size: 3}", "World sizes that fit"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, words):
    with pytest.raises(UsageError, match=r"grid\.yaml") as refused:
        labels(tmp_path, content)
    assert words in str(refused.value)


def test_a_huge_grid_is_refused_before_it_is_expanded(tmp_path):
    axes = "".join(f"  {n}: {list(range(1, 1001))}\n" for n in ("seed", "steps", "batch_size"))
    with pytest.raises(UsageError, match="1,000,000,000 cells"):
        labels(tmp_path, f"recipes: [ddp]\nparameters:\n{axes}")


def test_the_shipped_grids(root):
    # The grid for one GPU lists commands, and is not a sweep.
    sweeps = set(root.glob("grids/*.yaml")) - {root / "grids/one_gpu.yaml"}
    grids = {path.stem: grid.read(path) for path in sweeps}
    assert len(grids["accuracy"]) == 30
    assert {cell.settings.device for cell in grids["gpu"]} == {"cuda"}
    pages = {path.stem for path in root.glob("notebooks/*/*.ipynb")}
    assert pages - {cell.recipe.name for cell in grids["gpu"]} == {"xla"}
