"""Capture batches 10 to 19 of the quick start's job, then stop.

nsys profile -t cuda,nvtx -c cudaProfilerApi --capture-range-end=repeat python examples/nsight_capture.py
"""

import lightning as L
from quickstart import CharTransformer, loaders

import lightning_treeprof as tp

if __name__ == "__main__":
    profiler = tp.TreeProfiler(capture=tp.Capture(10, 20, exit_after=True))
    L.Trainer(max_epochs=1, devices=1, profiler=profiler).fit(CharTransformer(), *loaders())
