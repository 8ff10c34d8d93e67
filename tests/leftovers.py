"""Finding what a command left behind."""

from contextlib import suppress
from pathlib import Path

import psutil

from compile_cookbook.launch.processes import is_alive, wait_until

MARK = "COOKBOOK_TEST_MARK"


def marked_processes(env):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == env[MARK] and is_alive(process):
                found.append(process)
    return found


def scratch_directories(env):
    return list(Path(env["TMPDIR"]).glob("compile-cookbook-*"))


def ranks_that_printed(text, env):
    """In the run that is going on. A rank's own files are behind an overlay."""
    logs = (log for path in scratch_directories(env) for log in path.glob("launch-*/rank*.log"))
    return sum(text in log.read_text() for log in logs)


def assert_nothing_left(env):
    wait_until(lambda: not marked_processes(env) and not scratch_directories(env), 30)
    assert [process.cmdline() for process in marked_processes(env)] == []
    assert scratch_directories(env) == []
