"""Record the operators of three batches, and export a trace for Perfetto and stacks for a flame graph."""

import lightning as L
from quickstart import CharTransformer, loaders

import lightning_treeprof as tp

if __name__ == "__main__":
    profiler = tp.TreeProfiler("runs/operators", ops=tp.Ops(10, 13, shapes=True, flops=True, memory=True))
    L.Trainer(max_steps=20, devices=1, profiler=profiler).fit(CharTransformer(), *loaders())

    report = tp.load("runs/operators")[-1]
    for entry in report.flat(group_by="shape", sort_by="self", limit=5):
        print(f"{entry['self_ms']:8.2f} ms  {entry['calls']:4}  {entry['name']}  {entry['shapes'] or ''}")
    report.export("runs/operators/window.trace.json")
    report.export("runs/operators/stacks.folded")
