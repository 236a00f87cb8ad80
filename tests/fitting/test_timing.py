"""The estimate of a fit, its one bar, and its time limit. No test waits for a real clock."""

import logging
import time

import pytest
from support import EDITOR, copy_task, flags_of
from toy import RECIPE, Toy

import prisme_hf
from prisme_hf.api.fit import OPTIONS
from prisme_hf.fitting import estimate
from prisme_hf.runs.folder import Run
from prisme_hf.timetable import Phase, Timetable

PACE = estimate.Pace(token=1e-4, head=1e-4, marks_step=1, glance_step=1, action=0, megabytes=1500)


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_stages_share_what_the_fixed_ones_leave_and_inherit_what_is_saved(clock):
    phases = [Phase("a", 10, True), Phase("b", 10, True), Phase("c", 20, True), Phase("score", 20)]
    timetable = Timetable(phases, deadline=1100)
    assert timetable.seconds_left() == 60
    assert timetable.begin("a") == 1020
    clock[0] += 5
    assert timetable.begin("unplanned") is None
    assert timetable.begin("c") == 1080  # b was passed over
    assert timetable.begin("score") is None
    assert Timetable(phases).begin("a") is None


@pytest.mark.parametrize(("seconds", "steps"), [(10, 10), (0, 1), (100, 20)])
def test_training_ends_by_its_deadline_with_its_rate_decayed(tmp_path, clock, seconds, steps):
    toy = Toy(tmp_path, RECIPE.model_copy(update={"steps": 20}))
    draw = toy.objective.draw

    def draw_for_a_second(step):
        clock[0] += 1 if step else 0.5  # the first is also drawn for the fingerprint
        return draw(step)

    toy.objective.draw = draw_for_a_second
    toy.train(deadline=clock[0] + seconds)
    assert toy.record["complete"] and toy.record["steps"] == steps


def test_a_fit_says_what_it_will_cost_and_then_shows_one_bar(base, tmp_path, capsys):
    prisme_hf.fit(base, copy_task(20), tmp_path, steps=25, batch_size=2, **EDITOR)
    said = capsys.readouterr().err
    before, _, after = said.partition("GB of disk.")
    assert "It will take about" in before and "%|" not in before
    assert "100%" in after and "done" in after and "it/s" not in after


def test_a_time_limit_shortens_a_fit_that_the_same_call_then_finds_finished(
    base, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(estimate, "_measure", lambda *_: PACE)
    options = {"batch_size": 2, "max_minutes": 0.001, **EDITOR}
    result = prisme_hf.fit(base, copy_task(200), tmp_path, **options)
    assert "past --max-minutes" in capsys.readouterr().err
    assert Run.open(tmp_path).config.adapter_training.steps < 32  # by default 600
    assert prisme_hf.predict(result.adapter, copy_task(1))[0]["prediction_actions"]
    assert prisme_hf.fit(base, copy_task(200), tmp_path, **options).rows == result.rows


@pytest.mark.parametrize("minutes", [0, -1, float("nan"), "5"])
def test_a_time_limit_must_be_a_positive_number(base, tmp_path, minutes):
    with pytest.raises(prisme_hf.PrismeError, match="max_minutes"):
        prisme_hf.fit(base, copy_task(20), tmp_path, max_minutes=minutes)


def test_the_librarys_logger_silences_messages_and_bars(base, tmp_path, capsys, caplog):
    with caplog.at_level(logging.WARNING, "prisme_hf"):
        prisme_hf.fit(base, copy_task(20), tmp_path, steps=1, **EDITOR)
    assert not capsys.readouterr().err.strip()


def test_every_option_of_fit_is_a_flag():
    flags = {option.flag or "--" + name.replace("_", "-") for name, option in OPTIONS.items()}
    assert {flag.partition("/")[0] for flag in flags} <= set(flags_of("fit"))
    assert len(flags) > 25


def test_a_fault_of_ours_is_not_shown_as_the_users(prisme, monkeypatch, base):
    monkeypatch.setattr("prisme_hf.api.generate.answer", lambda *_: max([]))
    assert prisme("generate", base, "x", refused="may be a fault of prisme-hf").status == 70
