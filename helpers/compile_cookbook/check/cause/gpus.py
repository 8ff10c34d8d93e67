"""Recognising errors that happen because there is no GPU."""

import re

from ...core.formats.results import Failure

_PACKAGES = {
    "flash_attn": "flash-attn",
    "xformers": "xFormers",
    "bitsandbytes": "bitsandbytes",
    "transformer_engine": "Transformer Engine",
    "apex": "Apex",
    "liger_kernel": "Liger Kernel",
    "cupy": "CuPy",
    "pynvml": "NVML",
}
_NO_DRIVER = re.compile(
    r"NVIDIA driver|No CUDA GPUs|not compiled with CUDA|CUDA_HOME|libcuda|dummy base class"
    r"|'CUDA' backend|from the 'CPU' backend|_cuda_\w+|cudaError|CUDA (error|driver)"
)
_GLOO_LACKS = re.compile(
    r"gloo.*(not |un)(support|implement)|((not |un)support|cannot use).*gloo|not implemented.*Work"
    r"|Work::\w+ not implemented|Invalid scalar type",
    re.I,
)
_MENTIONS_GPU = re.compile(
    r"(?<![\w/-])(cuda|nccl|gpus?|nvidia)(?![\w-]|\.py)|is_cuda|NCCL|_cuda_", re.I
)


def _text(failure: Failure) -> str:
    """Return the error message and the line of code that raised it."""
    last = failure.story.rpartition('  File "')[2]
    return f"{failure.summary}\n{last.partition(chr(10))[2]}"


def mentions_a_gpu(failure: Failure) -> bool:
    return bool(_MENTIONS_GPU.search(_text(failure)))


def needs_a_gpu(failure: Failure) -> str | None:
    """Name the feature that needs a real GPU, if that is why the script failed.

    This is used when CUDA is emulated on the CPU.
    """
    traceback, text = failure.story, _text(failure)
    files = re.findall(r'File "([^"]+)"', traceback)
    for package, name in _PACKAGES.items():
        inside = any(file.startswith(package) for file in files[-3:])
        if inside or re.search(package.replace("_", "[_-]?"), text, re.I):
            return name
    if any(file.startswith("triton/") for file in files) or "'triton'" in failure.summary:
        launched = re.findall(r"(\w+)\[.*\]\(", traceback.partition('File "triton/')[0])
        return f"the Triton kernel {launched[-1]}" if launched else "a Triton kernel"
    if "flex_attention" in traceback and re.search("CPU|cpu", failure.summary):
        return "the backward pass of FlexAttention"
    if re.search(r"CUDAGraph|torch/cuda/graphs\.py", traceback):
        return "a CUDA graph that the script captures itself"
    if re.search(r"assert .*(is_cuda|\.device(\.type)? ==|== .nccl)", text):
        return "code that asserts that it is on a GPU"
    if _GLOO_LACKS.search(failure.summary):
        called = re.findall(r'distributed_c10d\.py", line \d+, in (\w+)', traceback)
        return f"{called[0] if called else 'a collective'} in a form that gloo lacks"
    if missing := re.search(
        r"'_(Event|Stream|DeviceProperties)' .*no attribute '(\w+)'", failure.summary
    ):
        return f"the attribute {missing[2]} of CUDA's {missing[1]}"
    if _NO_DRIVER.search(failure.summary):
        called = re.findall(r'File "torch/[^"]+", line \d+, in (\w+)', traceback)
        return f"torch's {called[0]}" if called else "a CUDA call"
    return None
