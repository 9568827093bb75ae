"""NVIDIA's profilers: whether one is attached, and the switch that they obey."""

import os

import torch

from .gpu import devices

HOW_TO_CAPTURE = (
    "Run the job under `nsys profile -t cuda,nvtx -c cudaProfilerApi --capture-range-end=repeat`, "
    "or with `treeprof nsys`."
)

# Each tool tells the process where its injected library is.
_SIGNS = {
    "NSYS_PROFILING_SESSION_ID": "nsys",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR": "ncu",
    "NV_NSIGHT_INJECTION_PORT_BASE": "ncu",
    "CUDA_INJECTION64_PATH": "an NVIDIA tool",
}


def attached_tool() -> str | None:
    return next((tool for variable, tool in _SIGNS.items() if os.environ.get(variable)), None)


def why_unserved() -> str | None:
    """Why a capture would record nothing, and what to do about it."""
    if not torch.cuda.is_available():
        return f"there is no CUDA device to capture, so it emits only NVTX ranges. {HOW_TO_CAPTURE}"
    if attached_tool() is None:
        return f"no NVIDIA profiler is attached, so nothing records it. {HOW_TO_CAPTURE}"
    return None


def start_capture() -> None:
    if torch.cuda.is_available():
        devices.synchronize()  # Kernels queued by earlier steps are not the window's.
        with devices.one_in_use():
            torch.cuda.profiler.start()


def stop_capture() -> None:
    if torch.cuda.is_available():
        try:
            devices.synchronize()
        finally:
            with devices.one_in_use():
                torch.cuda.profiler.stop()
