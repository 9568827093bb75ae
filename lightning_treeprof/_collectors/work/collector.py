"""Counts a step of warm-up, and another whenever samples show that the shapes have changed."""

from collections import Counter
from collections.abc import Iterator

import torch

from ..._events.log import Observer
from ..._events.stats import Timings
from ..._events.step import Mode, Step
from ..._record.model import Work
from ..base import Collector, Context, Draft, Need
from . import columns, operators
from .count import MAX_OPERATORS, Counting
from .estimate import Estimate, Series, Shape
from .peaks import Peaks, peaks_of

# The share of FLOPs that may be of a type with no known peak rate.
_UNRATED_SHARE = 0.01


class WorkCollector(Collector):
    only_counts = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._series = {True: Series(), False: Series()}
        self._counting: Counting | None = None
        self._peaks = Peaks({}, None, None)
        # Why no step of this run can be counted.
        self._obstacle: str | None = None

    @classmethod
    def prepare(cls) -> None:
        operators.prepare()

    def observe(self, step: Step) -> Observer | None:
        self._counting = None
        if self not in step.inspectors or step.loop != self.context.main_phase or self._obstacle:
            return None
        device = next(iter(self.context.devices()), torch.device("cpu"))
        self._peaks = peaks_of(device, self.context.options)
        counting = Counting(self.context.log, device.type != "cpu", self._peaks)
        self._obstacle = counting.start()
        self._counting = None if self._obstacle else counting
        return self._counting

    def finish(self, step: Step, timings: Timings, usual_ns: float, cost_ns: float) -> float:
        counting, self._counting = self._counting, None
        if step.loop != self.context.main_phase or not step.counted:
            return 0.0
        calls = sum(timing.calls for node, timing in timings.items() if node.label.kind == "module")
        shape = Shape(step.input_shapes, calls, step.tokens or step.samples, step.input_tokens)
        if counting is None:
            if step.phase == step.loop and step.mode in (Mode.HOST, Mode.PROBE):
                self._series[step.stepped].add_sample(shape)
            return 0.0
        if counting.replayed_graph:
            self._obstacle = "a replayed CUDA graph hides its operators"
        elif counting.operators > MAX_OPERATORS:
            self._obstacle = f"a step has over {MAX_OPERATORS:,} operators"
        elif not counting.was_compiling:
            self._series[step.stepped].add_count(shape, counting.result())
        return counting.hidden_cost_ns

    def wants_inspection(self, step: Step) -> Need:
        series = self._series[step.stepped]
        if self._obstacle or step.loop != self.context.main_phase or not series.is_outdated:
            return Need.NONE
        return Need.REFRESH if series.keeps_changing else Need.URGENT

    def report(self, draft: Draft) -> None:
        phase, totals = self.context.main_phase, draft.totals
        if self._obstacle:
            draft.notes.append(f"FLOPs are not counted: {self._obstacle}.")
            return
        steps = totals.phases.get(phase)
        size = steps and (steps.tokens or steps.samples)
        mean_size = size / steps.stats.steps if steps and size else None
        found = {key: series.estimate(mean_size) for key, series in self._series.items() if series.counts}
        if not (found and steps):
            return
        # Until both kinds of step are counted, they differ by the optimizer alone.
        parts = {stepped: found.get(stepped) or found[not stepped] for stepped in (True, False)}
        weights = {stepped: totals.counts[phase, stepped] for stepped in parts}
        usual = parts[max(weights, key=weights.__getitem__)]
        problems = list(self._problems(usual))
        draft.notes += problems
        work = self._work(parts, weights, is_whole=not problems)
        draft.fields["work"] = work
        for tree in draft.sampled:
            if tree.phase == phase:
                has_limits = (
                    usual.holds and self._is_rated(usual.work.flops_by_type) and bool(self._peaks.bytes_per_s)
                )
                columns.add_columns(tree, parts, with_limits=has_limits)
                draft.notes += columns.notes_on_formulas(tree, usual)

    def _work(self, parts: dict[bool, Estimate], weights: dict[bool, int], *, is_whole: bool) -> Work:
        flops: Counter[str] = Counter()
        recomputed = tokens = 0.0
        for stepped, estimate in parts.items():
            scale = estimate.scale * weights[stepped] / sum(weights.values())
            flops.update({type: round(n * scale) for type, n in estimate.work.flops_by_type.items()})
            recomputed += estimate.work.recomputed_flops * scale
            tokens += (estimate.shape.input_tokens or 0) * scale
        rates = {type: self._peaks.flops_per_s(type) for type in flops} if self._is_rated(flops) else {}
        return Work(
            {type: float(amount) for type, amount in flops.most_common() if amount},
            {type: rate for type, rate in rates.items() if rate},
            recomputed,
            tokens or None,
            is_whole,
            dict(self._peaks.by_type),
        )

    def _is_rated(self, flops: Counter[str]) -> bool:
        unrated = sum(n for type, n in flops.items() if not self._peaks.flops_per_s(type))
        return unrated <= _UNRATED_SHARE * flops.total()

    def _problems(self, estimate: Estimate) -> Iterator[str]:
        if not estimate.holds:
            yield "Shapes vary too much between steps for MFU or limits to hold. FLOPs are of one step."
        if estimate.work.lacks_forward:
            yield "MFU is absent: modules that run eagerly between graph breaks are counted in backward only."

    def new_epoch(self) -> None:
        for series in self._series.values():
            series.new_epoch()
