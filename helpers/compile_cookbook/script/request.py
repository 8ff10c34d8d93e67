"""The request to check a script. Mistakes in it are found here, before torch is imported."""

import os
import re
import shlex
import shutil
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, Self

from ..core.errors import UsageError
from ..core.settings import Settings, writable_directory

WORLD_SIZE, STEPS, TIMEOUT = 2, 3, 600.0
Form = Literal["script", "module", "command"]
_SHELL_SHEBANG = re.compile(rb"#!.*\b(ba|da|z)?sh\b")
_SUBMITS_A_JOB = re.compile(r"(sbatch|qsub|bsub|ray job submit)( |$)")


def _find_script(given: str, args: Sequence[str]) -> Path:
    """Return the script's absolute path, or raise UsageError if it is not valid Python."""
    try:
        if os.path.exists(given) and not os.path.isfile(given):
            raise UsageError(f"{given} is not a file. Give the training script itself.")
        source = Path(given).read_bytes()
    except OSError as error:
        program = shutil.which(given) and not os.path.exists(given)
        hint = f" For a program, use --command {shlex.join([given, *args])}" if program else ""
        raise UsageError(f"{given} cannot be read: {error.strerror}.{hint}") from None
    if given.endswith((".sh", ".bash", ".sbatch", ".slurm")) or _SHELL_SHEBANG.match(source):
        line = shlex.join(["bash", given, *args])
        raise UsageError(f"{given} is a shell script. Check it with --command {line}")
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, given, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        line = f", line {n}" if (n := getattr(error, "lineno", None)) else ""
        message = getattr(error, "msg", error)
        raise UsageError(f"{given}{line}: SyntaxError: {message}") from None
    return Path(given).absolute()


def _find_module(name: str) -> Path:
    """Return the module's path, without importing the packages that contain it."""
    first, *rest = parts = name.split(".")
    spec = None
    if all(part and os.sep not in part for part in parts):
        spec = PathFinder.find_spec(first, [os.getcwd()]) or find_spec(first)
    for part in rest:
        folders = list(spec.submodule_search_locations or []) if spec else []
        spec = PathFinder.find_spec(part, folders)
    if not spec:
        raise UsageError(f"No module named {name} is found from {os.getcwd()}.")
    return Path(spec.origin or os.getcwd())


def split_line(what: str, line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        raise UsageError(f"{what} cannot be split into words: {error}, in {line}") from None


def search_path() -> str:
    """Return a PATH that finds this environment's launchers and ninja, even if it is not active."""
    return os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])


def _find_program(given: str, *args: str) -> Path:
    """Return the path of a command's program, or raise UsageError if it cannot be checked."""
    if submits := _SUBMITS_A_JOB.match(" ".join([os.path.basename(given), *args])):
        raise UsageError(
            f"{submits[1]} would queue real jobs, which the check can neither watch nor stop. Run "
            f"the check inside the job, around its srun or torchrun line."
        )
    if found := shutil.which(given, path=search_path()):
        return Path(found).absolute()
    if os.path.isfile(given):
        runner = "python" if given.endswith(".py") else "bash"
        raise UsageError(
            f"{given} is no program on PATH. Use --command {runner} {shlex.quote(given)}"
        )
    raise UsageError(
        f"The program {given!r} is not found. Give its words as they are typed, without quotes "
        f"around the line, and put `env` before any NAME=VALUE."
    )


@dataclass(frozen=True)
class ScriptRequest:
    path: Path  # The path of the script, the module or the command's program.
    argv: list[str]
    settings: Settings
    out: Path | None = None
    form: Form = "script"
    emulates_cuda: bool = False  # Whether CUDA is emulated on the CPU.
    allow_writes: bool = False
    allow_network: bool = False
    quick: bool = False
    has_step_limit: bool = False  # The user said how many steps to check.
    resume: tuple[str, ...] = ()  # The further arguments with which the script resumes.

    @classmethod
    def of(
        cls,
        script: str | os.PathLike[str],
        args: Sequence[object],
        *,
        module: bool = False,
        command: bool = False,
        device: str | None = None,
        out: str | os.PathLike[str] | None = None,
        allow_writes: bool = False,
        allow_network: bool = False,
        quick: bool = False,
        steps: object = None,
        resume: str | Sequence[object] | None = None,
        **parameters: object,
    ) -> Self:
        """Validate the arguments of `check_script`, and raise UsageError if one is wrong."""
        if isinstance(args, str | bytes):
            raise UsageError(f"args must be a list, such as {args.split()}, and not one string.")
        if module and command:
            raise UsageError("Give -m or --command, not both. A command can be: python -m MODULE")
        if device not in (None, "cpu"):
            raise UsageError(
                f"device can only be cpu, not {device!r}. Without it, the script picks its own."
            )
        parameters["steps"] = STEPS if steps is None else steps
        settings, argv = Settings().updated(parameters), [os.fspath(script), *map(str, args)]
        form: Form = "command" if command else "module" if module else "script"
        path = _find_program(*argv) if command else _find_module(argv[0]) if module else None
        folder = None if out is None else writable_directory("--out", os.fspath(out))
        path = path or _find_script(argv[0], argv[1:])
        allowed = allow_writes, allow_network
        if quick and resume:
            raise UsageError("A quick check does not test resuming. Leave out --quick or --resume.")
        words = split_line("--resume", resume) if isinstance(resume, str) else resume or ()
        options = bool(device), *allowed, quick, steps is not None, tuple(map(str, words))
        return cls(path, argv, settings, folder, form, *options)

    @property
    def name(self) -> str:
        """The name shown in the report. For a command, it is the script or module that it runs."""
        if self.form != "command":
            return self.argv[0] if self.form == "module" else self.path.name
        pairs = zip(["", *self.argv], self.argv, strict=False)
        named = (word for before, word in pairs if before == "-m" or word.endswith((".py", ".sh")))
        return Path(next(named, self.argv[0])).name

    @property
    def launch_line(self) -> list[str]:
        """The command line that a user would type to run the job without the check."""
        torchrun = ["torchrun", f"--nproc-per-node={self.settings.world_size}"]
        before = {"command": [], "module": [*torchrun, "-m"], "script": torchrun}
        return [*before[self.form], *self.argv]

    def as_command(self) -> Self:
        """Return this request as a `python` command, for a script that starts its own ranks."""
        if self.form == "command":
            return self
        python = ["python", "-m"] if self.form == "module" else ["python"]
        return replace(self, argv=[*python, *self.argv], form="command")
