"""The arithmetic, under an injected clock and any order of marks."""

import statistics

import jobs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import FakeClock

import lightning_treeprof as tp
from lightning_treeprof._output.report import Report
from lightning_treeprof._record import codec
from lightning_treeprof._record.model import Record
from lightning_treeprof._recording import nodes
from lightning_treeprof._recording.nodes import BACKWARD_PASS, GC, OPTIMIZER, Label, Shape
from lightning_treeprof._recording.sampling import Mode, Sampler
from lightning_treeprof._recording.sums.ledger import Ledger
from lightning_treeprof._recording.switchboard import board
from lightning_treeprof._recording.timeline import Timeline

LABELS = [
    Label("a", "region"),
    Label("b", "region"),
    Label("hook", "hook", lifts=True),
    OPTIMIZER,
    BACKWARD_PASS,
]
MOVES = st.tuples(
    st.sampled_from(["open", "open", "close", "close", "pause", "charge", "observe", "step", "between"]),
    st.sampled_from(LABELS),
    st.integers(0, 50),
)


def report_of(ledger):
    return Report(Record("loop", "run", 0, 0, True, 0.0, tuple(ledger.trees({}))))


@given(st.lists(MOVES, max_size=80))
def test_no_order_of_marks_loses_time(moves):
    import json

    clock = FakeClock()
    timeline = Timeline(clock, Shape())
    ledger = Ledger(timeline.shape.root, 0)
    for move, label, ms in [*moves, ("step", None, 1)]:
        before = clock()
        clock.wait(ms)
        if move in ("open", "close"):
            getattr(timeline, move)(label)
        elif move == "pause":
            timeline.note_pause(GC, before, clock())
        elif move in ("charge", "observe"):
            getattr(timeline, move)(before + ms * 500_000)
        elif move == "step":
            ledger.add_step("train", 0, timeline.cut(clock()), ms, None)
        else:
            ledger.add_between(timeline.cut(clock()))
    report = report_of(ledger)
    jobs.assert_adds_up(report)
    assert report._record.wall_ns == clock()
    assert all(0 <= row["min_ms"] <= row["max_ms"] for row in report.rows() if row["min_ms"] is not None)
    assert codec.decode(json.loads(codec.encode(report._record))) == report._record


@given(st.lists(st.integers(1, 5_000), min_size=2, max_size=200))
def test_aggregates_match_the_steps(times):
    clock = FakeClock()
    timeline = Timeline(clock, Shape())
    ledger = Ledger(timeline.shape.root, 0)
    for ms in times:
        timeline.open(LABELS[0])
        clock.wait(ms)
        timeline.close(LABELS[0])
        ledger.add_step("train", 0, timeline.cut(clock()), ms * 10**6, None)
    root, row = report_of(ledger).rows()
    assert (row["calls"], row["min_ms"], row["max_ms"]) == (len(times), min(times), max(times))
    assert row["cpu_ms"] == pytest.approx(statistics.mean(times))
    assert row["cpu_std_ms"] == pytest.approx(statistics.stdev(times), abs=1e-3)
    for percent in (50, 95):
        exact = sorted(times)[-(-len(times) * percent // 100) - 1]
        assert root[f"p{percent}_ms"] == pytest.approx(exact, rel=0.003)


def test_rows_past_the_cap_join_an_overflow_row(clock, monkeypatch):
    monkeypatch.setattr(nodes, "MAX_NAMED_ROWS", 10)
    with tp.profile(warmup_steps=0) as prof:
        for step in range(50):
            with tp.region(f"request {step}"), tp.region("inner"):
                jobs.delay(1)
            prof.step()
    found = jobs.rows(prof.report)
    assert len(found) == 12
    assert (found["[overflow]"]["kind"], found["[overflow]"]["cpu_ms"]) == ("overflow", 0.9)
    assert any("[overflow]" in note for note in prof.report.notes)


def run_sampler(sampler, steps, step_ms, sample_ms, *, can_hold=False, fixed_ms=0):
    taken = {}
    for index in range(steps):
        mode = None
        if sampler.wants("train", first=index == 0, last=False):
            taken[index] = mode = sampler.mode(can_hold=can_hold, last=False, alone=False)
        sampler.spend(1e6 * (fixed_ms + (sample_ms if mode else 0)))
        sampler.done(int(step_ms * 1e6), True, ordinary=True)
        if mode:
            sampler.took(mode, sample_ms * 1e6)
    return taken


@pytest.mark.parametrize("can_hold", [False, True])
@pytest.mark.parametrize(("budget", "fixed_ms"), [(0.01, 0), (0.01, 0.08), (0.05, 0)])
def test_the_rate_spends_most_of_the_budget_and_no_more(budget, fixed_ms, can_hold):
    taken = run_sampler(Sampler(budget, None), 10_000, 20, 5, can_hold=can_hold, fixed_ms=fixed_ms)
    assert 0.6 * budget < (len(taken) * 5 + 10_000 * fixed_ms) / (10_000 * 20) < 0.72 * budget
    assert {index % 5 for index in taken} == set(range(5)), "it must not beat against a logging period"


def test_floors_beat_the_budget():
    sampler = Sampler(1e-9, None)
    assert run_sampler(sampler, 100, 20, 5, can_hold=True) == {1: Mode.HOST, 2: Mode.HELD, 3: Mode.HELD}
    sampler.new_epoch(2 * 10**9)
    assert run_sampler(sampler, 100, 20, 5, can_hold=True) == {8: Mode.HOST, 9: Mode.HELD}
    assert sampler.forced == 2
    sampler.new_epoch(10**8)
    assert run_sampler(sampler, 30, 20, 5) == {}
    sampler.new_epoch(6 * 10**8)
    assert run_sampler(sampler, 45, 20, 5) == {}
    sampler.new_epoch(9 * 10**8)
    assert list(run_sampler(sampler, 50, 20, 5)) == [48], "an epoch that turns out long"
    sampler.new_epoch(10**8)
    assert run_sampler(sampler, 20, 20, 5) == {}
    sampler.new_epoch(8 * 10**8)
    assert list(run_sampler(sampler, 30, 20, 5)) == [28], "the same, with 0.4 s of validation to come"
    sampler.new_epoch(10**8)
    assert list(run_sampler(sampler, 20, 25, 5)) == [5], "an epoch whose steps got slower"


def test_streaks_stop_for_the_floors(clock, monkeypatch):
    monkeypatch.setattr("lightning_treeprof._recording.sums.overhead._cost_of_a_call", lambda: 1000)
    taken = []
    with tp.profile(max_overhead=1e-9) as prof:
        for steps, ms in [(20, 20), (40, 20), (60, 20), (60, 20), (10, 20), (10, 20), (10, 30)]:
            taken.append([])
            for index in range(steps):
                taken[-1] += [index] * board.watching
                with tp.region("work"):
                    clock.wait(ms)
                prof.step()
            prof.epoch()
    assert taken == [[0, 2, 3, 4], [], [48], [8], [8], [], [5]]


def test_a_fixed_period():
    assert list(run_sampler(Sampler(0.01, 4), 10, 20, 5)) == [0, 4, 8]


@given(
    st.lists(st.lists(st.tuples(st.booleans(), st.sampled_from(LABELS)), max_size=8), min_size=1, max_size=3),
    st.randoms(),
)
def test_a_streak_adds_up_to_what_its_steps_would_one_by_one(orders, random):
    from lightning_treeprof._recording import session
    from lightning_treeprof._recording.sums.streak import Streak

    steps = [[(*mark, random.randrange(9)) for mark in random.choice(orders)] for _ in range(25)]

    def run(longest):
        clock = FakeClock()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(session, "perf_counter_ns", clock)
            patch.setattr(Streak, "LONGEST", longest)
            with tp.profile(every_n_steps=20) as prof:
                timeline = prof._run.session.timeline
                for marks in steps:
                    for opens, label, ms in marks:
                        timeline.open(label) if opens else timeline.close(label)
                        clock.wait(ms)
                    for _, label, _ in marks:
                        timeline.close(label)
                    prof.step(2)
        record = prof.report._record
        trees = [(t.phase, t.tree, t.samples, t.percentiles) for t in record.trees]
        found = {
            (r["phase"], r["tree"], r["path"]): r for r in prof.report.rows() if r["cpu_ms"] or r["calls"]
        }
        return found, trees, sorted(step.ns for step in record.slow_steps)

    assert run(250) == run(0)
