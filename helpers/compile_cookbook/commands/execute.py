"""Executing one notebook through papermill, on this interpreter."""

import json
import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import papermill
import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

from ..core.system import scratch
from ..launch.processes import is_alive, signal_and_wait, wait_until
from ..report.progress import PROGRESS_FILE
from .cells import own_modules

# A result is saved as PAGE.CHECK.json. A notebook may write JSON of its own into the same folder.
RESULT_FILES = "*.*.json"


def _kernel_manager(directory: Path, owner: str, notebook: Path) -> type[AsyncKernelManager]:
    variables = {PROGRESS_FILE: str(directory / "progress"), scratch.OWNER: owner}
    if own_modules(notebook):  # As in Jupyter, a notebook can import the files beside it.
        folders = [str(notebook.parent), os.environ.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))

    class OwnKernel(AsyncKernelManager):
        """Starts a kernel on this interpreter.

        The user's `python3` kernel is ignored, because it may belong to another environment. The
        sockets are in a private directory, so that two runs cannot race for a port.
        """

        def __init__(self, **options: Any) -> None:
            super().__init__(transport="ipc", ip=str(directory / "k"), **options)
            self.connection_file = str(directory / "kernel.json")

        async def _async_interrupt_kernel(self) -> None:
            """Skip the interrupt at shutdown, which an idle kernel may log as an error."""

        @property
        def kernel_spec(self) -> KernelSpec:
            return KernelSpec(
                argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
                env=variables,
                language="python",
            )

    return OwnKernel


def _stop_kernel(owner: str) -> None:
    """Kill the kernel. Its agent then removes the ranks and their files, as after any crash."""
    this = psutil.Process()
    everything = this.children(recursive=True)
    signal_and_wait(this.children(), signal.SIGKILL, 1.0)
    if not wait_until(lambda: not any(map(is_alive, everything)), 5.0):
        signal_and_wait(everything, signal.SIGKILL, 1.0)
    scratch.remove_all(owner)  # The agent may not have got that far, or may not have started.


def _first_error(output: Path) -> papermill.PapermillExecutionError | None:
    """Return the notebook's first error.

    papermill reports the last one, which may only be a consequence of an earlier one.
    """
    for index, cell in enumerate(json.loads(output.read_bytes())["cells"]):
        for found in (o for o in cell.get("outputs", []) if o["output_type"] == "error"):
            where = index, cell["execution_count"], "".join(cell["source"])
            what = found["ename"], found["evalue"], found["traceback"]
            return papermill.PapermillExecutionError(*where, *what)
    return None


def execute(
    notebook: Path,
    output: Path,
    parameters: Mapping[str, object],
    on_progress: Callable[[str], None],
    *,
    keep_going: bool = False,
) -> Exception | None:
    """Run `notebook` and save it as `output`, even if a cell fails. Returns the first error."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    stopped_by: list[Exception] = []
    owner = secrets.token_hex(4)
    # A socket's path is limited to about 100 bytes, which a long TMPDIR can use up.
    parent_directory = None if len(tempfile.gettempdir()) < 60 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="kernel-", dir=parent_directory) as directory:

        def work() -> None:
            try:
                papermill.execute_notebook(
                    notebook,
                    # papermill would read braces in a path as a template.
                    str(output).replace("{", "{{").replace("}", "}}"),
                    dict(parameters),
                    kernel_name="python3",
                    progress_bar=False,
                    start_timeout=180,
                    allow_errors=keep_going,
                    kernel_manager_class=_kernel_manager(Path(directory), owner, notebook),
                )
            except Exception as error:
                stopped_by.append(error)
            finally:
                done.set()

        # papermill runs in a thread, because in the main thread it would handle Ctrl-C itself.
        done = threading.Event()
        threading.Thread(target=work, daemon=True).start()
        try:
            while not done.wait(0.2):
                line = ""
                with suppress(FileNotFoundError):
                    line = Path(directory, "progress").read_text(encoding="utf-8")
                on_progress(line)
        except BaseException:
            _stop_kernel(owner)
            done.wait(10)  # papermill saves what has run so far.
            raise
    if keep_going and stopped_by and isinstance(stopped_by[0], papermill.PapermillExecutionError):
        return _first_error(output) or stopped_by[0]
    return stopped_by[0] if stopped_by else None
