"""The arithmetic, under an injected clock and any order of events."""

import statistics

import jobs
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import lightning_treeprof as tp
from lightning_treeprof._events import call_tree
from lightning_treeprof._events.active import active
from lightning_treeprof._events.labels import BACKWARD_PASS, GC, OPTIMIZER, Label

LABELS = [
    Label("a", "region"),
    Label("b", "region"),
    Label("hook", "hook", top_level=True),
    OPTIMIZER,
    BACKWARD_PASS,
]
MOVES = st.tuples(
    st.sampled_from(["open", "open", "open_silently", "close", "close", "pause", "charge", "step", "read"]),
    st.sampled_from(LABELS),
    st.integers(0, 50),
)
with_clock = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def play(clock, moves, after_each=lambda prof: None):
    with tp.profile(every_n_steps=4) as prof:
        log = active.here()
        for move, label, ms in [*moves, ("step", None, 1)]:
            before = clock()
            clock.wait(ms)
            if move == "pause":
                log.pauses._stamps.extend([(before, log.thread, GC, True), (clock(), log.thread, GC, False)])
            elif move == "charge":
                log.charge(before + ms * 500_000)
            elif move == "step":
                prof.step()
            elif move == "read":
                jobs.assert_adds_up(prof.report)
            else:
                getattr(log, move)(label)
            after_each(prof)
    return prof.report


@with_clock
@given(st.lists(MOVES, max_size=80))
def test_no_order_of_events_loses_time(clock, moves):
    report = play(clock, moves)
    jobs.assert_adds_up(report)
    assert report.wall_s == pytest.approx((sum(ms for *_, ms in moves) + 1) / 1000)
    assert all(0 <= row["min_ms"] <= row["max_ms"] for row in report.rows() if row["min_ms"] is not None)


@with_clock
@given(st.lists(MOVES, max_size=60))
def test_it_makes_no_difference_when_events_are_added_up(clock, moves):
    def busy_rows(report):
        return [row for row in report.rows() if row["cpu_ms"] or row["calls"]]

    late = play(clock, moves)
    assert busy_rows(play(clock, moves, lambda _: active.here().reduce())) == busy_rows(late)


@with_clock
@given(st.lists(st.integers(1, 5_000), min_size=2, max_size=300))
def test_aggregates_match_the_steps(clock, no_inspections, times):
    with tp.profile(warmup_steps=0, every_n_steps=100, report_every=None) as prof:
        for ms in times:
            with tp.region("a"):
                clock.wait(ms)
            prof.step()
    root, row = jobs.rows(prof.report).values()
    assert (row["calls"], row["min_ms"], row["max_ms"]) == (len(times), min(times), max(times))
    assert row["cpu_ms"] == pytest.approx(statistics.mean(times))
    assert row["cpu_std_ms"] == pytest.approx(statistics.stdev(times), abs=1e-3)
    for percent in (50, 95):
        exact = sorted(times)[-(-len(times) * percent // 100) - 1]
        assert root[f"p{percent}_ms"] == pytest.approx(exact, rel=0.003)


def test_rows_past_the_cap_join_an_overflow_row(clock, no_inspections, monkeypatch):
    monkeypatch.setattr(call_tree, "MAX_NAMED_ROWS", 10)
    with tp.profile(warmup_steps=0) as prof:
        for step in range(50):
            with tp.region(f"request {step}"), tp.region("inner"):
                jobs.delay(1)
            prof.step()
    found = jobs.rows(prof.report)
    assert len(found) == 12
    assert (found["[overflow]"]["kind"], found["[overflow]"]["cpu_ms"]) == ("overflow", 0.9)
    assert any("[overflow]" in note for note in prof.report.notes)
