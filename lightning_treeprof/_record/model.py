"""One epoch of one rank, as it is stored. docs/format.md describes every field.

Times are integer nanoseconds. Rows hold self times only, summed over their tree's steps; totals are
derived, so the sums hold in any record. Named tuples are stored as arrays: add fields at the end,
with defaults.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

STEP_PHASES = ("train", "val", "test", "predict")
PHASES = (*STEP_PHASES, "warmup", "sanity", "probed", "between")
MAIN_PHASE = {"fit": "train", "loop": "train", "validate": "val", "test": "test", "predict": "predict"}
STEP_HOOKS = ("training_step", "validation_step", "test_step", "predict_step")

MAX_DEPTH = 2_000
# Above this busy share, the GPU sets the pace and the host's waits are for it.
GPU_BOUND = 0.8

Path = tuple[str, ...]


class Gpu(NamedTuple):
    self_ns: int | None
    std_ns: int | None = None
    self_std_ns: int | None = None
    idle_ns: int = 0
    syncs: int = 0


class Op(NamedTuple):
    name: str
    thread: str
    kernel: bool = False
    shapes: str | None = None
    stack: tuple[str, ...] | None = None


class Counters(NamedTuple):
    """What an operator window counted in a row itself. None: the option was off."""

    flops: int | None
    cpu_alloc: int | None
    cpu_free: int | None
    cuda_alloc: int | None
    cuda_free: int | None


class Row(NamedTuple):
    parent: int  # an index of an earlier row, or -1
    name: str
    kind: str
    calls: int
    self_ns: int
    min_ns: int | None = None
    max_ns: int | None = None
    std_ns: int | None = None
    self_std_ns: int | None = None
    direction: str | None = None
    module: str | None = None
    class_name: str | None = None
    source: str | None = None
    compiled: bool = False
    left_bytes: int | None = None
    gpu: Gpu | None = None
    op: Op | None = None
    counters: Counters | None = None


@dataclass(frozen=True)
class Tree:
    phase: str
    tree: str
    steps: int
    rows: tuple[Row, ...]
    epoch: int = 0
    host_steps: int = 0
    gpu_steps: int = 0
    samples: int | None = None
    sync_idle_ns: int = 0
    percentiles: dict[str, int] = field(default_factory=dict)

    def ms(self, ns: float) -> float:
        """A sum over this tree's steps, as milliseconds per step."""
        return ns / self.steps / 1e6

    def add_up(self, own: list[int]) -> list[int]:
        """Turn each row's own amount, in place, into the total with its descendants."""
        for index in range(len(own) - 1, -1, -1):
            if (parent := self.rows[index].parent) >= 0:
                own[parent] += own[index]
        return own

    @cached_property
    def cpu_ns(self) -> list[int]:
        return self.add_up([row.self_ns for row in self.rows])

    @cached_property
    def self_cuda_ns(self) -> list[int | None]:
        return [row.gpu.self_ns if row.gpu else None for row in self.rows]

    @cached_property
    def cuda_ns(self) -> list[int | None]:
        if not self.gpu_steps:
            return [None] * len(self.rows)
        totals = self.add_up([ns or 0 for ns in self.self_cuda_ns])
        pairs = zip(totals, self.self_cuda_ns, strict=True)
        return [total if total or own is not None else None for total, own in pairs]

    @cached_property
    def paths(self) -> list[Path]:
        paths: list[Path] = []
        for row in self.rows:
            paths.append((*paths[row.parent], row.name) if row.parent >= 0 else (row.name,))
        return paths

    @cached_property
    def total_ns(self) -> int:
        return sum(row.self_ns for row in self.rows)

    @property
    def step_ms(self) -> float:
        return self.ms(self.total_ns)


@dataclass(frozen=True)
class View:
    """The display options of the run, so that a loaded report reads as it was printed."""

    depth: int | None = None
    min_pct: float = 1.0
    sort_by: str = "total"


class Earlier(NamedTuple):
    """A row's time per step in an earlier epoch."""

    name: str
    clock: str
    epoch: int
    steps: int
    ms: float
    std_ms: float | None


class SlowStep(NamedTuple):
    phase: str
    step: int
    ns: int
    row: str
    excess_ns: int


class Compilation(NamedTuple):
    phase: str
    step: int
    ns: int
    again: bool


class RankCost(NamedTuple):
    name: str
    min_ms: float
    median_ms: float
    max_ms: float
    max_rank: int


class Straggler(NamedTuple):
    rank: int
    row: str
    clock: str
    ms: float
    others_ms: float


@dataclass(frozen=True)
class Spread:
    ranks: int
    missing: tuple[int, ...]
    costs: tuple[RankCost, ...]
    straggler: Straggler | None


class Span(NamedTuple):
    name: int  # an index into Trace.names, as are category and track
    category: int
    track: int
    start_ns: int
    ns: int
    flow: int  # links a launch to its kernel; 0 for neither


@dataclass(frozen=True)
class Trace:
    names: tuple[str, ...]
    spans: tuple[Span, ...]


@dataclass(frozen=True)
class Record:
    stage: str
    run_id: str
    epoch: int
    rank: int
    complete: bool
    started: float
    trees: tuple[Tree, ...]
    world_size: int = 1
    model: str | None = None
    device: str | None = None
    overhead_ns: int | None = None
    peak_bytes: int | None = None
    workers: int | None = None
    notes: tuple[str, ...] = ()
    view: View = View()
    latest: Tree | None = None
    earlier: tuple[Earlier, ...] = ()
    slow_steps: tuple[SlowStep, ...] = ()
    compilations: tuple[Compilation, ...] = ()
    spread: Spread | None = None
    trace: Trace | None = None

    @cached_property
    def memo(self) -> dict[str, Any]:
        """Where analyses of this record keep their results. It is not stored."""
        return {}

    def find(self, phase: str, tree: str) -> Tree | None:
        return next((t for t in self.trees if t.phase == phase and t.tree == tree), None)

    @property
    def phase(self) -> str:
        """The phase that the stage is about, or warm-up while there is nothing else."""
        phase = MAIN_PHASE.get(self.stage, "train")
        present = {tree.phase for tree in self.trees if tree.tree != "thread"}
        return "warmup" if phase not in present and "warmup" in present else phase

    @property
    def wall_ns(self) -> int:
        return sum(tree.total_ns for tree in self.trees if tree.tree == "steps")

    @property
    def overhead_pct(self) -> float | None:
        if self.overhead_ns is None or not self.wall_ns:
            return None
        return 100 * self.overhead_ns / self.wall_ns
