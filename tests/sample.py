"""The share of the tests that fits CI's 90 minutes on two slow cores. `--all` runs the rest too.

scripts/test loads this as a pytest plugin. It never leaves out a fast test, a file or a page.
"""

from collections import Counter

# Of a file's slow tests, the first runs, and then one in so many.
ONE_IN = {
    "test_advise": 4,
    "test_cli": 3,
    "test_correct_runs": 2,
    "test_doctor": 2,
    "test_examples": 5,
    "test_gpu_box": 3,
    "test_hosted": 4,
    "test_integration_faults": 4,
    "test_interrupts": 2,
    "test_launch": 2,
    "test_llama": 8,
    "test_script_cases": 4,
    "test_script_causes": 3,
    "test_script_command": 2,
    "test_script_kinds": 3,
    "test_script_launches": 4,
    "test_script_lookalikes": 3,
    "test_script_rehearsal": 3,
    "test_script_size": 3,
    "test_script_verdicts": 3,
    "test_sharding": 2,
    "test_sweep": 3,
    "test_timing": 2,
}
# Any other page runs as far as its first verdict, which is its main recipe's.
WHOLE_PAGES = {"ddp"}


def split(items):
    """The tests and notebook cells that run, and those that do not."""
    kept, left, slow, judged = [], [], Counter(), set()
    for item in items:
        name, runs = item.path.stem, True
        if item.path.suffix == ".ipynb":
            runs = name in WHOLE_PAGES or name not in judged
            if "verdict" in item.cell.metadata.get("tags", []):
                judged.add(name)
        elif item.get_closest_marker("repeats"):
            runs = False
        elif item.get_closest_marker("slow"):
            runs = slow[name] % ONE_IN.get(name, 1) == 0
            slow[name] += 1
        (kept if runs else left).append(item)
    return kept, left


def pytest_collection_modifyitems(config, items):
    items[:], left = split(items)
    config.hook.pytest_deselected(items=left)
