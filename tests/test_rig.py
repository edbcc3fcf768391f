import contextlib
import json
import multiprocessing
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, delaying, python, setup_of
from launch import launch

import lgoc
from lgoc import config, rig, train
from lgoc.storage import Folder


def command(*words):
    rig.run(rig.parser().parse_args(words))


def experiment(name):
    python("standin.py", "run/plan.csv", name)
    return name


def history(folder="run"):
    return Folder(folder).verified()["history"]


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return tmp_path_factory.mktemp("original")


@pytest.fixture
def started(project, original):
    """A run that was told one log. The first test makes it, and the others get a copy."""
    if any(original.iterdir()):
        shutil.copytree(original, project, dirs_exist_ok=True)
    else:
        command("init", "run", "plant=servo")
        command("tell", "run", experiment("0.csv"))
        shutil.copytree(project, original, dirs_exist_ok=True)


def test_the_tutorial_converges(project):
    script = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/rig.md").read_text(), re.S)[0].replace(
        "cd docs/examples\n", ""
    )
    shell = f"import os; os.environ['PATH'] = {str(Path(sys.executable).parent)!r} + os.pathsep + os.environ['PATH'];"
    output = python("-c", shell + f"os.execvp('bash', ['bash', '-ec', {script!r}])").stdout
    simulated = setup_of("plant=servo").plant
    best = lgoc.Learner(simulated.problem, model=simulated.truth).ask().info["predicted_cost"]
    assert history()[-1]["cost"] == pytest.approx(best, rel=0.01) and history()[0]["cost"] > 1.2 * best
    assert "Stop here; converged" in output
    assert {"history.csv", "summary.json", "best_plan.csv", "trajectory.png", "check.png"} <= set(os.listdir("run"))
    assert Path("run/plan.csv").read_text().startswith("time,torque,angle,rate,K_torque_angle,K_torque_rate\n")


def test_status_and_help_need_no_torch(started):
    for arguments in (("lgoc.rig", "status", "run"), ("lgoc.rig", "--help"), ("lgoc.train", "--help")):
        assert not re.search(r"\| +torch$", python("-X", "importtime", "-m", *arguments).stderr, re.M)


def test_refused_logs_leave_the_run_unchanged(started):
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    Path("again.csv").write_text(Path("0.csv").read_text("utf-8-sig").replace(",", ".").replace(";", "\t"))
    Path("bad.csv").write_text("Time_ms;Running\n1;1\n")
    for logs, message in (
        (["again.csv"], r"again.csv: this log was already told.*trial 0 \(0.csv\)"),
        ([experiment("1.csv"), "bad.csv"], "bad.csv, row 1: missing column"),
        (["1.csv", "1.csv"], "already told"),
        (["none.csv"], "no such file"),
    ):
        with pytest.raises(lgoc.LgocError, match=message):
            command("tell", "run", *logs)
    with pytest.raises(lgoc.LgocError, match="already holds a run"):
        command("init", "run", "plant=servo")
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_withdraw_restores_the_plan_and_keeps_the_file(started, capsys):
    plan = Path("run/plan.csv").read_text()
    command("tell", "run", experiment("wrong.csv"))
    command("withdraw", "run", "1")
    assert Path("run/plan.csv").read_text() == plan and len(history()) == 1
    assert Path("wrong.csv").read_bytes() in [path.read_bytes() for path in Path("run/data").iterdir()]
    command("tell", "run", experiment("1.csv"))
    command("withdraw", "run", "0")
    assert [row["trial"] for row in history()] == [1] and "withdrawn: trial 0" in capsys.readouterr().out


def test_tell_says_which_readings_it_left_out(project, capsys):
    command("init", "run", "plant=servo")
    rows = [line.split(";") for line in Path(experiment("0.csv")).read_text("utf-8-sig").splitlines()]
    for row in rows[-101:-99]:
        row[3] = "-999"
    Path("0.csv").write_text("\n".join(map(";".join, rows)))
    command("tell", "run", "0.csv")
    said = re.findall(r"In trial 0, (\d+) of the readings of (\w+) .* at (\S+) s", capsys.readouterr().out)
    assert said == [("2", "rate", "1")]


def test_tell_says_that_it_found_a_delay(project, capsys):
    command("init", "run", "plant=arm", "plant.horizon=60")
    plant = delaying(setup_of("plant=arm", "plant.horizon=60").plant, 2)
    outcome = plant.run(lgoc.Learner.load("run", plant.problem).ask(), np.random.default_rng(0))
    rows = np.column_stack([0.01 * np.arange(60), outcome.readings[:-1], outcome.commands])
    np.savetxt("0.csv", rows, delimiter=",", header="time,q1,q2,w1,w2,u1,u2", comments="")
    command("tell", "run", "0.csv")
    assert "a delay of 2 samples" in capsys.readouterr().out
    assert json.loads(Path("run/summary.json").read_text())["delay"] == 2


def test_seed_learns_and_check_does_not(started, capsys):
    command("init", "other", "plant=servo")
    first = Path("other/plan.csv").read_text()
    command("check", "other", "0.csv")
    assert Folder("other").verified()["experiments"] == []
    command("seed", "other", "0.csv")
    command("check", "other", experiment("1.csv"))
    _, angle_nominal, angle_learned, *_ = map(float, Path("other/check.csv").read_text().splitlines()[20].split(","))
    assert angle_learned < 0.3 * angle_nominal and history("other") == []
    output = capsys.readouterr().out
    assert Path("other/plan.csv").read_text() != first and "seed0" in output and "1, in motion" in output
    command("withdraw", "other", "seed0")
    assert Path("other/plan.csv").read_text() == first


def test_edits_between_trials_take_effect_from_any_folder(started, project, tmp_path):
    cost, source = history()[0]["cost"], Path("servo.py")
    source.write_text(source.read_text().replace("Q=[100, 0.1], R=[0.1]", "Q=[200.0, 0.2], R=[0.2]"))
    Path("plant/servo.yaml").write_text(Path("plant/servo.yaml").read_text().replace("u_max: 2.0", "u_max: 0.5"))
    shutil.move(project, tmp_path / "moved")
    launch("lgoc.rig", "plan", "moved/run", cwd=tmp_path)
    assert history()[0]["cost"] == pytest.approx(2 * cost, rel=0.01)
    assert max(float(line.split(",")[1]) for line in Path("run/plan.csv").read_text().splitlines()[1:]) <= 0.5


def test_a_log_is_on_disk_before_anything_is_computed(started, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("lgoc.runs.diagnostics.model_report", lambda *_: 1 / 0)
        command("tell", "run", experiment("1.csv"))
    command("status", "run")
    assert len(history()) == 2 and "plan.csv is out of date" in capsys.readouterr().out
    command("tell", "run", "1.csv")
    assert len(history()) == 2 and history()[1]["cost"] < history()[0]["cost"]


def test_a_second_writer_is_refused(started):
    with Folder("run").locked():
        done = launch("lgoc.rig", "tell", "run", experiment("1.csv"), check=False)
    assert done.returncode == 1 and "locked by another" in done.stderr and len(history()) == 1


def killed(action, seconds):
    """Run `action` in a child that is killed after a while, and return what it printed."""
    child = multiprocessing.get_context("fork").Process(target=action)
    with open("said.txt", "w") as said, contextlib.redirect_stdout(said):
        child.start()
    child.join(seconds)
    child.kill()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return Path("said.txt").read_text()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_nothing_acknowledged_is_lost_in_100_kills(started):
    problem, log = setup_of("plant=servo").plant.problem, experiment("1.csv")
    for moment in np.geomspace(0.02, 0.8, 50):  # storing comes before learning, so most kills are early
        shutil.rmtree("copy", ignore_errors=True)
        shutil.copytree("run", "copy")
        said = killed(lambda: command("tell", "copy", log), moment)
        assert len(lgoc.Learner.load("copy", problem).memory.rows) in ((2,) if "Stored" in said else (1, 2))

    def simulate(folder, trials):
        recipe = config.Recipe(
            ["plant=servo", "optimizer=gradient", "model=nominal", f"trials={trials}", "stop_early=false"]
        )
        train.train(*recipe.compose(), recipe, Path(folder))

    simulate("broken", 1)
    for moment in np.linspace(0.1, 0.5, 50):
        killed(lambda: simulate("broken", len(history("broken")) + 2), moment)
        acknowledged = len(Path("broken/history.csv").read_text().splitlines()) - 1
        assert len(lgoc.Learner.load("broken", problem).history) >= acknowledged
    for folder in ("broken", "whole"):
        simulate(folder, 110)
    assert [row["cost"] for row in history("broken")] == [row["cost"] for row in history("whole")]
    assert json.loads(Path("broken/summary.json").read_text())["experiments"] == 110
