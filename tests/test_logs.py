from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import small_plant
from hypothesis import given
from hypothesis import strategies as st

import lgoc
from lgoc.runs.diagnostics import free_runs
from lgoc.runs.logs import LogFormat, read_log, read_reference
from lgoc.runs.tables import write_table

PROBLEM = small_plant(state_names=["angle", "rate"], input_names=["torque"], units={"angle": "rad"}).problem
HEADER, TIME = ["time", "angle", "rate", "torque"], 0.05 * np.arange(41)


def signals(time):
    return np.column_stack([time, np.sin(time), np.cos(time), np.floor(time / 0.05 + 1e-9) / 10])


def text(rows=None, header=HEADER, separator=","):
    rows = signals(TIME) if rows is None else rows
    return "".join(separator.join(map(str, row)) + "\n" for row in [header, *np.asarray(rows).tolist()])


def read(content, **form):
    data = content if isinstance(content, bytes) else content.encode()
    return np.hstack(read_log(Path("log.csv"), data, PROBLEM, LogFormat(**form), trial=True))


@pytest.mark.parametrize(
    "content",
    [
        text(),
        text(separator=";").replace(".", ","),
        text(separator="\t"),
        text(separator="  "),
        text(separator=" , "),
        text().replace("\n", "\r\n").encode("utf-8-sig"),
        text(separator="\t").encode("utf-16"),
        ("Prüfstand 3, 20 °C\n\n" + text()).encode("cp1252"),
        text(header=["TIME", "Angle [rad]", "RATE", "Torque"]),
        text(signals(TIME)[:, ::-1], HEADER[::-1]),
        text().replace("\n", ",extra\n"),
        text().replace("\n", "\n,,,\n\n"),
        text().replace("torque\n", "torque\ns,rad,rad/s,Nm\n"),
        "# " + text() + "# end of run\n",
        text(signals(0.05 * np.arange(-7, 60))),
        text(signals(TIME) + np.array([1234.5, 0, 0, 0])),
        text(signals(0.0125 * np.arange(164))),
        text(np.repeat(signals(TIME), 2, axis=0)),
    ],
)
def test_files_as_people_save_them_read_the_same(content):
    assert read(content) == pytest.approx(signals(TIME)[:, 1:], abs=1e-9)


def test_names_scales_and_trigger():
    rows = signals(0.05 * np.arange(-5, 41))
    rows = np.column_stack([rows[:, 0] * 1000 + 300, np.degrees(rows[:, 1]), rows[:, 2:], rows[:, 0] >= 0])
    columns = {"time": {"column": "ms", "scale": 1e-3}, "angle": {"column": "deg", "scale": np.pi / 180}, "rate": "w"}
    result = read(text(rows, ["ms", "deg", "w", "torque", "go"]), columns=columns, trigger="go")
    assert result == pytest.approx(signals(TIME)[:, 1:])


@given(st.integers(0, 1000), st.sets(st.integers(1, 39), max_size=4))
def test_jitter_and_dropped_rows_are_resampled(seed, dropped):
    time = TIME + np.append(0, np.random.default_rng(seed).uniform(-0.005, 0.005, 40))
    rows = np.column_stack([signals(time)[:, :3], signals(TIME)[:, 3]])
    result = read(text(np.delete(rows, list(dropped), axis=0)))
    assert result == pytest.approx(signals(TIME)[:, 1:], abs=0.06)
    assert result[:, :2] == pytest.approx(signals(TIME)[:, 1:3], abs=0.01)


def test_an_aborted_run_gives_its_whole_rows():
    content = text(signals(TIME[:21]))
    assert read(content[: content.rindex(",")][:-3]) == pytest.approx(signals(TIME[:20])[:, 1:])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text(np.delete(signals(TIME), range(10, 20), axis=0)), "row 12: a gap of 0.55 s"),
        (text(signals(TIME)[[0, 1, 2, 4, 3, 5]]), "row 6: time runs backwards"),
        (text(header=["time", "angle", "speed", "torque"]), "row 1: missing column 'rate'; the header has .*'speed'"),
        (text(header=["time", "angle [deg]", "rate", "torque"]), "missing column 'angle'"),
        (text().replace("\n", ",rate\n"), "'rate' appears twice"),
        (text(signals(2 * TIME)), "sample time is 0.1 s, but the config has dt = 0.05"),
        (text(signals(TIME / 2)), "sample time is 0.025 s"),
        (text().replace("0.5,", "oops,", 1), "row 12, column 'time': 'oops' is not a number"),
        ("time;angle;rate;torque\n0;1,234;0;0\n1;2,000;0;0\n", "row 2, column 'angle'.*decimal mark"),
        (text().replace(".", ","), "row 2: 8 cells under 4 names"),
        ("time,angle,rate,torque\n", "no data rows"),
        (text().replace("0.0,", ",", 1), "row 2: the first row has no time"),
        ("time,angle,rate,torque\n0,1,,1\n0.05,1,,1\n", "column 'rate' holds no number"),
        ("", "missing column"),
        (b"PK\x03\x04" + bytes(range(256)), "not a text table"),
    ],
)
def test_bad_logs_name_file_row_and_cause(content, message):
    with pytest.raises(lgoc.LgocError, match=f"^log.csv.*{message}"):
        read(content)


def test_references_use_the_same_reader(tmp_path):
    (tmp_path / "move.csv").write_text("Move\nTime;Angle\n0;0\n1;0,5\n2;2\n")
    assert read_reference(tmp_path / "move.csv", ["angle"], 0.5, 5)[:, 0].tolist() == [0, 0.25, 0.5, 1.25, 2]
    with pytest.raises(lgoc.LgocError, match="ends at 2 s"):
        read_reference(tmp_path / "move.csv", ["angle"], 0.5, 9)


def test_text_in_a_table_stays_text(tmp_path):
    write_table(tmp_path / "table.csv", ["a,b", "c"], [["=1+1", -2.5]])
    assert (tmp_path / "table.csv").read_text() == '"a,b",c\n\'=1+1,-2.5\n'


def test_the_error_in_motion_leaves_out_rows_at_rest():
    path = torch.tensor([[0, 0], [1, 0], [2, 0], [2, 0], [2, 0.0]], dtype=torch.float64)
    moving, everywhere = free_runs(lambda z, t: z[:, :1] + 3, path, torch.arange(4), 1, 1).flatten().tolist()
    assert moving == 2 and everywhere == pytest.approx(6.5**0.5)
