"""One epoch of one rank, as it is stored. docs/format.md describes every field.

Times are integer nanoseconds. Rows hold self times only, summed over their tree's steps; totals are
derived, so the sums hold in any record. An `_Array` is stored by position: add fields at its end, with
defaults.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from .settings import Settings

STEP_PHASES = ("train", "val", "test", "predict")
PHASES = (*STEP_PHASES, "warmup", "sanity", "probed", "between")
TREES = ("steps", "sampled", "ops", "thread", "worker")
MAIN_PHASE = {"fit": "train", "loop": "train", "validate": "val", "test": "test", "predict": "predict"}

MEMORY_PARTS = ("parameters", "gradients", "optimizer", "activations", "other")

MAX_DEPTH = 2_000
MAX_ENTRIES = 1_000_000
# Above this busy share, the GPU sets the pace and the host's waits are for it.
GPU_BOUND = 0.8
# From this share of waiting for a core, any row's time may be the machine's doing.
CONTENDED = 0.1
# A trend is judged by so many steps at each of its ends.
TREND_WINDOW = 8
# The calls of operators that take far longer than their FLOPs and bytes suggest.
SLOW_OPERATOR = re.compile(
    r"^(Tensor|torch|functional|_linalg|_fft|_special)\.\w*"
    r"(sort|topk|kthvalue|median|quantile|unique|multinomial|linalg|svd|inverse|fft|ctc|grid_sample|cdist|poisson)"
)

Kind = Literal[
    "root", "data", "transfer", "hook", "backward", "optimizer", "callback", "module", "region", "op",
    "compile", "comm", "sync", "gc", "recompute", "profiler", "overflow", "logger", "function",
]  # fmt: skip
Part = Literal["data", "forward", "backward", "optimizer", "callbacks", "comm"]
if TYPE_CHECKING:
    _Kind = Kind
    _Part = Part
else:
    _Kind = _Part = str  # A later release's values must load.

_T = TypeVar("_T")
Int = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Float = Annotated[float, Meta(ge=-1e24, le=1e24)]
Many = Annotated[tuple[_T, ...], Meta(max_length=MAX_ENTRIES)]
Path = tuple[str, ...]
Key = tuple[str, ...]

WHOLE_STEP: Key = ()
# In place of a key's "step": a row's self time outside its modules, and the time that samples missed.
SELF, UNSAMPLED = "self", "unsampled"


class _Array(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    pass


class Op(_Array, frozen=True):
    name: str
    thread: str
    kernel: bool = False
    shapes: str | None = None
    stack: Many[str] | None = None


class Row(_Array, frozen=True):
    parent: Int  # an index of an earlier row, or -1
    name: str
    kind: _Kind
    calls: Int
    self_ns: Int
    min_ns: Int | None = None
    max_ns: Int | None = None
    std_ns: Int | None = None
    self_std_ns: Int | None = None
    direction: str | None = None
    module: str | None = None
    class_name: str | None = None
    source: str | None = None
    compiled: bool = False
    part: _Part | None = None  # set on the row that starts a part of the step
    op: Op | None = None
    class_source: str | None = None  # of a library's module, whose `source` is the line that calls it


class Segment(_Array, frozen=True):
    """A stretch of a held step: its host time, the GPU work that it queued, and any wait that ended it."""

    row: Int  # that had most of it, or that waited; counted without `function` rows
    host_ns: Int
    gpu_ns: Int
    syncs: Int = 0
    # What waited first, and the user's line.
    call: str | None = None
    source: str | None = None


class Tree(Struct, frozen=True, dict=True, omit_defaults=True):
    phase: str
    tree: str
    steps: Int
    rows: Many[Row]
    epoch: Int = 0
    host_steps: Int = 0
    gpu_steps: Int = 0
    samples: Int | None = None
    tokens: Int | None = None
    sync_idle_ns: Int = 0
    percentiles: dict[str, Int] = {}
    # What collectors measured, a value for each row. A name says how to read it: see `is_additive`.
    columns: dict[str, Many[Int | None]] = {}
    timeline: Many[Segment] = ()  # of the latest held step

    def __hash__(self) -> int:
        return hash((self.phase, self.tree, self.epoch, self.total_ns))

    def ms(self, ns: float) -> float:
        """A sum over this tree's steps, as milliseconds per step."""
        return ns / self.steps / 1e6

    def column(self, name: str) -> Sequence[int | None]:
        return self.columns.get(name) or (None,) * len(self.rows)

    def totals(self, name: str) -> list[int | None]:
        """An additive column with each row's descendants added; None where none of them has an amount."""
        own = self.column(name)
        totals = self._add_up([amount or 0 for amount in own])
        return [total if total or mine is not None else None for total, mine in zip(totals, own, strict=True)]

    def _add_up(self, amounts: list[int]) -> list[int]:
        for index in range(len(amounts) - 1, -1, -1):
            if (parent := self.rows[index].parent) >= 0:
                amounts[parent] += amounts[index]
        return amounts

    @cached_property
    def cpu_ns(self) -> list[int]:
        return self._add_up([row.self_ns for row in self.rows])

    @cached_property
    def self_cuda_ns(self) -> Sequence[int | None]:
        return self.column("self_cuda_ns")

    @cached_property
    def cuda_ns(self) -> Sequence[int | None]:
        return self.totals("self_cuda_ns") if self.gpu_steps else (None,) * len(self.rows)

    @cached_property
    def paths(self) -> list[Path]:
        paths: list[Path] = []
        for row in self.rows:
            paths.append((*paths[row.parent], row.name) if row.parent >= 0 else (row.name,))
        return paths

    @cached_property
    def parts(self) -> list[Part | None]:
        """Each row's part of the step: its own, or else its parent's."""
        parts: list[Part | None] = []
        for row in self.rows:
            parts.append(row.part or (parts[row.parent] if row.parent >= 0 else None))
        return parts

    @cached_property
    def keys(self) -> list[Key]:
        """What matches each row across epochs, ranks and runs. A module has one key, whoever calls it.

        A module's is `(pass, module)`, a row inside one adds its name, and any other is `("step", *names)`.
        """
        keys: list[Key] = []
        for row in self.rows:
            if row.module is not None:
                keys.append(("recompute" if row.kind == "recompute" else str(row.direction), row.module))
            elif row.parent < 0:
                keys.append(("step",))
            elif (above := keys[row.parent])[0] != "step":
                keys.append((*above[:2], row.name))
            else:
                is_group = self.rows[row.parent].kind == "callback" and not self.rows[row.parent].calls
                keys.append(("step", row.name) if is_group else (*above, row.name))
        return keys

    @cached_property
    def total_ns(self) -> int:
        return sum(row.self_ns for row in self.rows)

    @property
    def step_ms(self) -> float:
        return self.ms(self.total_ns)


def file_and_line(source: str) -> str:
    """A `source` without its folders."""
    return source.replace("\\", "/").rpartition("/")[2]


def is_additive(column: str) -> bool:
    """Whether a column holds each row's own amount, summed over the steps, as `Row.self_ns` does."""
    return column.startswith("self_") and not column.endswith("_std_ns")


class View(Struct, frozen=True):
    """The display options of the run, so that a loaded report reads as it was printed."""

    depth: Int | None = None
    min_pct: Float = 1.0
    sort_by: str = "total"


class Earlier(_Array, frozen=True):
    """A row's time per step in an earlier epoch."""

    key: Key
    clock: str
    epoch: Int
    steps: Int
    ms: Float
    std_ms: Float | None


class SlowStep(_Array, frozen=True):
    phase: str
    step: Int
    ns: Int
    row: str
    excess_ns: Int


class SlowRow(_Array, frozen=True):
    """A row that made some of a phase's steps slow, and the function that was running then, if seen."""

    phase: str
    row: str
    count: Int
    excess_ns: Int  # in all
    steps: Many[Int]  # the first hundred
    function: str | None = None
    source: str | None = None
    steps_us: Many[Int] = ()  # the excess of each of `steps`


class CallSite(_Array, frozen=True):
    """A line of the user's that was seen to collect garbage, empty the GPU's cache, wait for it, or sort."""

    phase: str
    row: str
    function: str
    source: str
    ns: Int  # in the last step or stretch in which it was seen
    epoch: Int


class StepTimes(_Array, frozen=True):
    """One step in microseconds: the whole, and the self time of each of its trend's rows."""

    epoch: Int
    step: Int  # counted from the start of the run
    us: Int
    rows_us: Many[Int]


class Trend(Struct, frozen=True):
    """Some steps of the main phase, in order: the run's first, a few of earlier epochs, and this epoch's."""

    paths: Many[Many[str]]
    steps: Many[StepTimes]


class CpuUse(Struct, frozen=True, omit_defaults=True):
    """How the system scheduled the training thread during the epoch."""

    wall_ns: Int
    running_ns: Int
    waiting_ns: Int  # ready to run, with no core to run on
    process_ns: Int  # that all of the process's threads ran
    cores: Int  # that it may run on
    threads: Int  # torch's, within an operator
    quota: Float | None = None  # its cgroup's, in cores
    throttled_ns: Int | None = None  # by that quota, summed over cores
    longest_wait_ns: Int | None = None  # of any busy thread, where torch computes in several

    @property
    def waiting_share(self) -> float:
        waiting_ns = max(0, self.waiting_ns, self.longest_wait_ns or 0)
        return min(1.0, waiting_ns / self.wall_ns) if self.wall_ns > 0 else 0.0


class Debugging(Struct, frozen=True, omit_defaults=True):
    """The debugging aids that were on during the epoch."""

    launch_blocking: bool = False
    anomaly_mode: bool = False
    # Of a training step under anomaly mode: the share that it took to note a stack for each autograd node,
    # and the nodes whose gradients were checked for NaN.
    stacks_share: Float | None = None
    checked_nodes: Int | None = None


class Compilation(_Array, frozen=True):
    phase: str
    step: Int
    ns: Int
    again: bool
    reason: str | None = None  # the guard that failed
    source: str | None = None  # of the function that was compiled again
    steps: Int = 1  # More where, past a cap, it has the later ones of its kind too.


class Loader(Struct, frozen=True, omit_defaults=True):
    """A DataLoader that was used in the epoch. Its `worker` tree has this phase, and its root this name."""

    phase: str
    name: str
    workers: Int
    persistent_workers: bool
    pin_memory: bool  # False also where torch ignores it, for want of an accelerator.
    cores: Int  # that the process may use; other ranks may share them
    # Passes that were begun, and how many of them started workers.
    passes: Int
    starts: Int
    batches: Int
    # What the caller spent in `iter()` and on each pass's first batch, and on the other batches.
    start_ns: Int
    wait_ns: Int
    cpu_share: Float | None = None  # of the time that making a batch takes
    prefetch_factor: Int | None = None
    batch_size: Int | None = None
    source: str | None = None  # the user's line that made it, or else the one that iterates it
    stop_ns: Int = 0  # what the caller spent finding that a pass had ended, in which its workers stop
    late_start_ns: Int = 0  # the part of `wait_ns` that was for new workers' first batches
    in_thread: bool = False  # Whether the caller is another thread than the one that trains.
    transforms: Many[Row] = ()  # of one batch, if it is slow and has no workers; perhaps of an earlier epoch


class Work(Struct, frozen=True, omit_defaults=True):
    """The main phase's mean step. FLOPs are the model's own, by their operands' type, largest first."""

    flops: dict[str, Float]
    peak_flops_per_s: dict[str, Float] = {}
    recomputed_flops: Float = 0.0
    tokens: Float | None = None
    holds: bool = True  # False if it is of one step that does not stand for the rest, or of part of one.
    device_flops_per_s: dict[str, Float] = {}  # of every type that the device has, used or not


class OptimizerGroup(_Array, frozen=True):
    """The parameters that one optimizer steps in one way."""

    name: str
    implementation: str  # torch's "fused", "foreach" or "loop", or else its "own"
    can_fuse: bool
    tensors: Int
    bytes: Int


class Holder(_Array, frozen=True):
    """A module or row with the bytes that it holds itself. A `*` in its name stands for numbered blocks."""

    name: str
    bytes: Int
    source: str | None = None
    path: Many[str] = ()  # of the row with most of them; empty where that is a module's state


class Memory(Struct, frozen=True, omit_defaults=True):
    """Bytes at one instant of one step."""

    epoch: Int
    step: Int | None
    from_allocator: bool  # Otherwise it is what tensors hold, without operators' own working space.
    parameters: Int
    gradients: Int
    optimizer: Int
    activations: Int | None
    other: Int
    row: str | None = None  # that was running
    holders: Many[Holder] = ()
    # What the step allocated that no later step was seen to free.
    retained: Many[Holder] = ()
    recomputed: Int | None = None  # Activations that checkpointing makes again, and so need not keep.
    host_free: Int | None = None  # what the process could still take; read only if there are any

    @property
    def parts(self) -> dict[str, int | None]:
        return {name: getattr(self, name) for name in MEMORY_PARTS}

    @property
    def total(self) -> int:
        return sum(filter(None, self.parts.values()))


class MemoryReading(_Array, frozen=True):
    """Taken before a step of the main phase, counted from the start of the run."""

    step: Int
    allocated: Int | None
    resident: Int | None
    # `allocated` without the allocator's rounding, which varies between steps that hold the same tensors.
    requested: Int | None = None


class OutOfMemory(Struct, frozen=True, omit_defaults=True):
    phase: str
    step: Int | None
    memory: Memory
    row: str | None = None
    module: str | None = None
    class_name: str | None = None
    source: str | None = None
    direction: str | None = None
    requested_bytes: Int | None = None
    reserved_bytes: Int | None = None


class RankCost(_Array, frozen=True):
    name: str
    min_ms: Float
    median_ms: Float
    max_ms: Float
    max_rank: Int


class Straggler(_Array, frozen=True):
    rank: Int
    row: str
    clock: str
    ms: Float
    others_ms: Float
    saved_ms: Float | None = None  # of each step, if it were as fast there as the others
    function: str | None = None  # that has most of the row's time
    source: str | None = None  # that function's, or else the row's


class Spread(Struct, frozen=True):
    ranks: Int
    missing: Many[Int]
    costs: Many[RankCost]
    straggler: Straggler | None


class Span(_Array, frozen=True):
    name: Int  # an index into Trace.names, as are category and track
    category: Int
    track: Int
    start_ns: Int
    ns: Int
    flow: Int  # links a launch to its kernel; 0 for neither


class Trace(Struct, frozen=True):
    names: Many[str]
    spans: Many[Span]


class Head(Struct, frozen=True):
    """The fields that come first in a stored record, so that it can be found without decoding it."""

    stage: str
    run_id: str
    epoch: Int
    rank: Int
    complete: bool
    started: Float


class Record(Head, frozen=True, dict=True, omit_defaults=True):
    trees: Many[Tree]
    world_size: Int = 1
    model: str | None = None
    device: str | None = None
    overhead_ns: Int | None = None
    peak_bytes: Int | None = None
    device_bytes: Int | None = None
    memory: Memory | None = None  # at the peak of the latest step that was followed
    memory_readings: Many[MemoryReading] = ()
    out_of_memory: OutOfMemory | None = None
    workers: Int | None = None
    loaders: Many[Loader] = ()
    slow_rows: Many[SlowRow] = ()
    call_sites: Many[CallSite] = ()
    trend: Trend | None = None
    cpu: CpuUse | None = None
    debugging: Debugging | None = None
    work: Work | None = None
    optimizers: Many[OptimizerGroup] = ()
    notes: Many[str] = ()
    view: View = View()
    latest: Tree | None = None
    earlier: Many[Earlier] = ()
    slow_steps: Many[SlowStep] = ()
    compilations: Many[Compilation] = ()
    settings: Settings = Settings()
    spread: Spread | None = None
    trace: Trace | None = None
    model_has_row: bool = False  # Otherwise the step hook stands for the model's own call.
    latest_in: Int | None = None  # In a file only, in place of `latest`: the epoch whose record has it.

    def __hash__(self) -> int:
        return hash((self.run_id, self.stage, self.epoch, self.rank))

    def find(self, phase: str, tree: str) -> Tree | None:
        return next((t for t in self.trees if t.phase == phase and t.tree == tree), None)

    @cached_property
    def phase(self) -> str:
        """The phase that the stage is about, or warm-up while there is nothing else."""
        phase = MAIN_PHASE.get(self.stage, "train")
        present = {tree.phase for tree in self.trees if tree.tree not in ("thread", "worker")}
        return "warmup" if phase not in present and "warmup" in present else phase

    @property
    def module_tree(self) -> Tree | None:
        """The main phase's sampled tree, or else the latest from an earlier epoch."""
        return self.find(self.phase, "sampled") or self.latest

    @property
    def wall_ns(self) -> int:
        return sum(tree.total_ns for tree in self.trees if tree.tree == "steps")

    @property
    def contention(self) -> float:
        """The share of the epoch in which training waited for a core; 0 if that is not known."""
        return self.cpu.waiting_share if self.cpu else 0.0

    @property
    def is_contended(self) -> bool:
        return self.contention >= CONTENDED

    @property
    def overhead_pct(self) -> float | None:
        if self.overhead_ns is None or not self.wall_ns:
            return None
        return 100 * self.overhead_ns / self.wall_ns
