"""What is to be checked. A mistake in it is found here, before torch is imported."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..core.errors import UsageError
from ..core.settings import Settings, writable_directory

WORLD_SIZE, STEPS, TIMEOUT = 2, 3, 600.0


@dataclass(frozen=True)
class ScriptRequest:
    path: Path
    argv: list[str]
    settings: Settings
    out: Path | None = None

    @classmethod
    def of(
        cls,
        script: str | os.PathLike[str],
        args: Sequence[object],
        *,
        out: str | os.PathLike[str] | None = None,
        **parameters: object,
    ) -> Self:
        if isinstance(args, str | bytes):
            raise UsageError(f"args must be a list, such as {args.split()}, and not one string.")
        settings, given = Settings().updated(parameters), os.fspath(script)
        try:
            if os.path.exists(given) and not os.path.isfile(given):
                raise UsageError(f"{given} is not a file. Give the training script itself.")
            source = Path(given).read_bytes()
        except OSError as error:
            raise UsageError(f"{given} cannot be read: {error.strerror}.") from None
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(source, given, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            line = f", line {n}" if (n := getattr(error, "lineno", None)) else ""
            message = getattr(error, "msg", error)
            raise UsageError(f"{given}{line}: SyntaxError: {message}") from None
        folder = None if out is None else writable_directory("--out", os.fspath(out))
        return cls(Path(given).absolute(), [given, *map(str, args)], settings, folder)
