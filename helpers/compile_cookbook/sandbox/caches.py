"""The compilers' caches, which are the only folders that a run shares with the user's launches."""

import getpass
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

_PART_OF_A_CACHE = re.compile(
    r"[a-z2-7]{2}|[\w-]{40,}|tmp\w{8}|py\d+_\w+|compile_cookbook"
    r"|aotautograd|fxgraph|locks|precompiled_headers|triton|cache|dynamo|bisect"
)


def _default(variable: str) -> Path:
    user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    return {
        "TORCHINDUCTOR_CACHE_DIR": Path(tempfile.gettempdir(), f"torchinductor_{user}"),
        "TRITON_CACHE_DIR": Path("~/.triton/cache"),
        "TORCH_EXTENSIONS_DIR": Path("~/.cache/torch_extensions"),
    }[variable].expanduser()


def cache(variable: str) -> Path:
    """The folder that the variable names, unless that holds other files too, as /scratch might."""
    named = os.environ.get(variable)
    if named and all(_PART_OF_A_CACHE.fullmatch(path.name) for path in Path(named).glob("*")):
        return Path(named).resolve()
    return _default(variable).resolve()


def shared_caches() -> list[Path]:
    """Those that do not exist yet are made, because the kernel can only be told about real ones."""
    variables = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
    # Inductor keeps its precompiled headers in the default folder, whatever the variable says.
    folders = {*map(cache, variables), _default("TORCHINDUCTOR_CACHE_DIR").resolve()}
    for folder in folders:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    return sorted(folder for folder in folders if folder.is_dir())
