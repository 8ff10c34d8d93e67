"""The few Python packages that need help to work well in the sandbox.

Each Python process of a job imports this before its own code, so it imports little itself.
"""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

from ..core import patches
from ..core.system.imports import when_imported
from .caches import shared_caches

_LARGEST_COPIED_FILE = 1 << 20
_PATH_MAX = 4096
_LAYER = patches.Layer.ENVIRONMENT


def is_in_sandbox() -> bool:
    is_active = getattr(ctypes.CDLL(None), "compile_cookbook_is_active", None)
    return bool(is_active and ctypes.c_uint8(is_active()).value)


def _record(event: str, text: str) -> None:
    ctypes.CDLL(None).compile_cookbook_record(event.encode(), os.fsencode(text))


def free_shared_memory() -> None:
    """For a rank on another node, where the check cannot remove what the run put in /dev/shm."""
    if is_in_sandbox():
        ctypes.CDLL(None).compile_cookbook_free_memory()


def _give_safetensors_the_redirected_path(module: Any) -> None:
    """It renames its file into place with a raw system call, which the library cannot see."""
    aliases = filter(None, map(sys.modules.get, ("safetensors.torch", "safetensors.numpy")))

    @patches.around(module, "serialize_file", _LAYER, aliases)
    def serialize(original: Any, tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        path = ctypes.create_string_buffer(_PATH_MAX)
        if not ctypes.CDLL(None).compile_cookbook_path_to_replace(os.fsencode(filename), path):
            filename = os.fsdecode(path.value)
        return original(tensor_dict, filename, *args, **kwargs)


def _map_large_files_without_copying(numpy: Any, started: float, stop: Path) -> None:
    """`np.memmap` opens its file for writing by default, which would copy a whole data set.

    The job gets memory that is mapped read-only, in an array that says it is writable. If the job
    does write there, the run ends, and the check repeats it with real copies.
    """
    original = numpy.memmap.__new__
    protected: dict[int, str] = {}

    def is_large_and_the_users(filename: Any) -> bool:
        if not (isinstance(filename, str | os.PathLike) and os.path.isfile(filename)):
            return False
        status = os.stat(filename)
        return status.st_size > _LARGEST_COPIED_FILE and status.st_ctime < started

    def new(
        cls: type, filename: Any, dtype: Any = "u1", mode: str = "r+", *args: Any, **kw: Any
    ) -> Any:
        if mode not in ("r+", "readwrite") or not is_large_and_the_users(filename):
            return original(cls, filename, dtype, mode, *args, **kw)
        try:
            readable = original(cls, filename, dtype, "r", *args, **kw)
        except ValueError:  # The array is larger than the file, which r+ would extend.
            return original(cls, filename, dtype, mode, *args, **kw)
        memory: Any = (ctypes.c_char * readable.nbytes).from_address(readable.ctypes.data)
        memory.keeps_alive = readable
        array = numpy.ndarray.__new__(
            cls, readable.shape, readable.dtype, memory, 0, readable.strides
        )
        vars(array).update(vars(readable), mode="r+")
        protected[id(array._mmap)] = os.path.realpath(filename)
        _record("mapped", protected[id(array._mmap)])
        return array

    def set_item(array: Any, key: Any, value: Any) -> None:
        """Any other kind of write is a segmentation fault, which has the same outcome."""
        if array.mode == "r+" and id(array._mmap) in protected and memoryview(array._mmap).readonly:
            _record("mapped_written", protected[id(array._mmap)])
            stop.touch()
            os._exit(1)
        numpy.ndarray.__setitem__(array, key, value)

    patches.replace(numpy.memmap, "__new__", new, _LAYER)
    patches.replace(numpy.memmap, "__setitem__", set_item, _LAYER)


def _keep_ray_from_asking_about_the_cloud(usage: Any) -> None:
    """Ray asks three cloud metadata addresses before it reads RAY_USAGE_STATS_ENABLED.

    This can go once UsageStatsHead.run, in ray/dashboard/modules/usage_stats, reads that first.
    """
    patches.replace(usage, "get_cloud_from_metadata_requests", lambda: "unknown", _LAYER)


def _note_build_locks(module: Any, notes: Path) -> None:
    """A run is ended wherever it stands, which may be while it builds a C++ extension.

    `FileBaton` then leaves its lock file in the shared cache, and the user's next launch would wait
    for that file for ever. This can go once no supported torch builds under `FileBaton`.
    """

    @patches.around(module.FileBaton, "try_acquire", _LAYER)
    def acquire_and_note(try_acquire: Any, baton: Any) -> bool:
        path = Path(baton.lock_file_path).resolve()
        if (acquired := try_acquire(baton)) and any(map(path.is_relative_to, shared_caches())):
            (notes / f"{os.getpid()}-{id(baton)}").symlink_to(path)
        return acquired

    @patches.around(module.FileBaton, "release", _LAYER)
    def forget_and_release(release: Any, baton: Any) -> None:
        (notes / f"{os.getpid()}-{id(baton)}").unlink(missing_ok=True)
        release(baton)


def install(layer: Path, stop: Path, *, copies_mapped_files: bool) -> None:
    for name in ("ray._common.usage.usage_lib", "ray._private.usage.usage_lib"):
        when_imported(name, _keep_ray_from_asking_about_the_cloud)
    if not is_in_sandbox():
        return
    when_imported("torch.utils.file_baton", lambda m: _note_build_locks(m, layer / "build_locks"))
    when_imported("safetensors", _give_safetensors_the_redirected_path)
    if not copies_mapped_files:
        started = (layer / "settings").stat().st_mtime
        when_imported("numpy", lambda numpy: _map_large_files_without_copying(numpy, started, stop))
