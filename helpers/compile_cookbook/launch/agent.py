"""The process that starts ranks, watches them, and removes them when its client goes away.

It reads one launch per line on standard input. Ranks are forked from it, so it must stay
single-threaded, and must never use CUDA or compile anything.

Forked processes share their parent's hash seed, and so would all iterate over a set of strings in
the same order, which the ranks of a real job do not. A script's ranks therefore come from two
agents with different seeds. The first one watches the launch, and the second only starts its share.
"""

import gc
import importlib
import json
import os
import select
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from ..core.system import scratch
from . import cuda
from .processes import adopt_orphans, die_with_parent, stop_descendants, wait_until
from .protocol import LaunchDirectory, Outcome, Request
from .starting import Children
from .watch.command import CommandLaunch
from .watch.framework import FrameworkLaunch
from .watch.loop import Watched, watch
from .watch.own_ranks import OwnLaunch


class ClientGone(Exception):
    """The process that started this agent has died, or has closed the agent's input."""


def _has_no_children() -> bool:
    """Reap the children that have ended, and return whether none is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return True
    return False


def _end_all_descendants() -> None:
    stop_descendants(psutil.Process())
    wait_until(_has_no_children, 5.0)  # A process can be reaped only once all its threads are gone.


class Agent:
    def __init__(self, parent: int, can_fork: bool) -> None:
        self._parent, self._can_fork = parent, can_fork

    def _wait_for_input(self, seconds: float) -> str | None:
        """Return the client's next line, or None if none arrives within `seconds`."""
        # An open pipe does not prove that the client is alive, because a process that the client
        # forked holds the pipe open too.
        if os.getppid() != self._parent:
            raise ClientGone
        if not select.select([sys.stdin], [], [], seconds)[0]:
            return None
        if line := sys.stdin.readline():
            return line
        raise ClientGone

    def _pause(self, request: Request, children: Children) -> None:
        self._wait_for_input(request.poll_seconds)
        children.note_exits()

    def _start_and_watch(self, directory: LaunchDirectory, request: Request) -> None:
        """Start the command, the framework's launcher or this agent's ranks, and watch them."""
        if request.layer:
            request.layer.enter()
        directory.put("started", os.getpid())
        launch_type: type[Watched]
        ranks: list[int]
        if request.command:  # CommandLaunch runs the command, which starts its own ranks.
            launch_type, ranks = CommandLaunch, []
        elif request.hosted:  # The only child is the process that runs the framework's launcher.
            launch_type, ranks = FrameworkLaunch, [0]
        else:
            launch_type, ranks = OwnLaunch, request.ranks_of_agent(0)
        children_directory = directory.launcher if request.hosted else directory
        children = Children(children_directory, request, ranks, fork=self._can_fork)
        pause = partial(self._pause, request, children)
        directory.put("ending", watch(launch_type(directory, request), pause))

    def _start_second_share(self, directory: LaunchDirectory, request: Request) -> None:
        """Start the ranks that have the second hash seed, and wait until the launch has ended."""
        while not directory.has("started"):
            if directory.has("outcome"):
                return
            self._wait_for_input(0.005)
        if request.layer:
            request.layer.join(directory.get("started"))
        children = Children(directory, request, request.ranks_of_agent(1), fork=self._can_fork)
        while not (directory.has("ending") or directory.has("outcome")):
            self._pause(request, children)

    def _in_a_child(self, work: Callable[["Agent"], None], poll_seconds: float) -> None:
        """Do `work` in a forked child, because a process can never leave a sandbox again."""
        agent = Agent(os.getpid(), self._can_fork)
        if (child := os.fork()) == 0:
            try:
                die_with_parent()
                adopt_orphans()
                work(agent)
                _end_all_descendants()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        while not os.waitpid(child, os.WNOHANG)[0]:
            self._wait_for_input(poll_seconds)
        self._wait_for_input(0)  # The child may have been the first to see the client go.

    def _launch(self, directory: LaunchDirectory, is_second: bool) -> None:
        request: Request = directory.get("request")
        start = Agent._start_second_share if is_second else Agent._start_and_watch
        try:
            if request.layer:
                self._in_a_child(
                    lambda agent: start(agent, directory, request), request.poll_seconds
                )
            else:
                start(self, directory, request)
        finally:
            _end_all_descendants()
        # The child failed or was ended. The agent stays, to clean up if the client is killed.
        if not any(map(directory.has, ("ending", "outcome", "stop"))):
            directory.put("lost", None)
        elif is_second:
            directory.put("second_agent_done", None)
        # A process asked to stop, and the child that watched the launch ended without a report.
        # This happens when the sandbox could not be entered.
        elif directory.has("stop") and not directory.has("ending"):
            directory.put("outcome", Outcome())
        else:
            directory.put("outcome", directory.get("ending"))

    def serve(self) -> None:
        while True:
            if line := self._wait_for_input(0.2):
                path, is_second = json.loads(line)
                self._launch(LaunchDirectory(Path(path)), is_second)


def _preload(modules: tuple[str, ...]) -> None:
    from ..core import torch_private

    with cuda.not_started_by_imports():
        torch_private.preload_compiler()
        for name in modules:
            importlib.import_module(name)


def start(client_pid: str, owner: str, kind: str, *modules: str) -> None:
    """Serve launches until the client goes away. This is the entry point of an agent.

    If `kind` is "preload", the agent imports torch and `modules`, and its ranks are forks that
    inherit them. Otherwise each rank is a new interpreter. The scratch directories of `owner` are
    removed at the end.
    """
    adopt_orphans()
    if kind == "preload":
        gc.disable()
        _preload(modules)
        gc.freeze()  # Otherwise each rank's collector would visit, and so copy, what it inherits.
        gc.enable()
    with suppress(ClientGone):
        Agent(int(client_pid), can_fork=kind == "preload" and not cuda.has_started()).serve()
    scratch.remove_all(owner)
    os._exit(0)
