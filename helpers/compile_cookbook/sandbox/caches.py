"""The compilers' caches, which are the only folders that a run shares with the user's launches."""

import getpass
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
_OWN_FOLDER = "compile_cookbook"
_ONLY_IN_A_CACHE = re.compile(r"aotautograd|fxgraph|precompiled_headers|[\w-]{40,}|py\d+_\w+")
_ALSO_IN_A_CACHE = re.compile(r"[a-z2-7]{2}|tmp\w{8}|locks|triton|cache|dynamo|bisect")


def _default(variable: str) -> Path:
    user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    return {
        "TORCHINDUCTOR_CACHE_DIR": Path(tempfile.gettempdir(), f"torchinductor_{user}"),
        "TRITON_CACHE_DIR": Path("~/.triton/cache"),
        "TORCH_EXTENSIONS_DIR": Path("~/.cache/torch_extensions"),
    }[variable].expanduser()


def cache(variable: str) -> Path:
    """The folder in which a run keeps this cache, and which it may really write to.

    The variable may name a folder that also holds the user's data, such as /scratch, and that
    folder must stay protected. An empty folder may be meant for data too, so the run gets only
    a subfolder of it.
    """
    default = _default(variable).resolve()
    named = Path(os.environ.get(variable) or default).resolve()
    entries = {path.name for path in named.glob("*")} - {_OWN_FOLDER}
    if named == default:
        return default
    if not entries:
        return named / _OWN_FOLDER / variable.lower()
    others = [name for name in entries if not _ONLY_IN_A_CACHE.fullmatch(name)]
    is_a_cache = len(others) < len(entries) and all(map(_ALSO_IN_A_CACHE.fullmatch, others))
    return named if is_a_cache else default


def variables_for_job() -> dict[str, str]:
    """The variables that point the job at the subfolders which `cache` has chosen."""
    folders = {variable: cache(variable) for variable in _VARIABLES}
    return {name: str(path) for name, path in folders.items() if path.parent.name == _OWN_FOLDER}


def shared_caches() -> list[Path]:
    """Those that do not exist yet are made, because the kernel can only be told about real ones."""
    # Inductor keeps its precompiled headers in the default folder, whatever the variable says.
    folders = {*map(cache, _VARIABLES), _default("TORCHINDUCTOR_CACHE_DIR").resolve()}
    for folder in folders:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    return sorted(folder for folder in folders if folder.is_dir())
