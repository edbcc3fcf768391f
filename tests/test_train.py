import csv
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT, python
from launch import launch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

OWN = """
import torch, lgoc, servo

class Halving:
    def __call__(self, k, line):
        return 0.5**k

def plant(growth, **options):
    plant = servo.plant(0.05, 0.8, 0.1, **options)
    truth = plant.truth
    plant.truth = lambda x, u: truth(x, u) + growth * x**3
    return plant

def opaque():
    return lgoc.Problem(lambda x, u: torch.tensor([x[0] + u[0].item()]), [0], 5, 0.1, lgoc.TrackingCost(1, 1))
"""


def train(*overrides, **options):
    return launch("lgoc.train", *overrides, **options)


def costs(folder):
    return [float(row["cost"]) for row in csv.DictReader(Path(folder, "history.csv").read_text().splitlines())]


@pytest.fixture
def own(project):
    Path("own.py").write_text(OWN)
    Path("plant/wild.yaml").write_text("_target_: own.plant\ngrowth: 0\n")
    Path("plant/opaque.yaml").write_text("_target_: own.opaque\n")
    Path("step_size").mkdir()
    Path("step_size/halving.yaml").write_text("_target_: own.Halving\n")


def test_a_users_plant_gives_a_full_run_folder_and_resumes(project):
    assert "Results are in" in python("-m", "lgoc.train", "plant=servo", "trials=2", "plant.noise.sensor=1e-3").stdout
    (folder,) = Path("outputs").iterdir()
    assert {"history.csv", "summary.json", "plan.csv", "trajectory.png", "residual.png", "cost.png"} <= set(
        os.listdir(folder)
    )
    train(f"resume={folder}", "trials=4", "stop_early=false")
    train("plant=servo", "trials=4", "plant.noise.sensor=1e-3", "stop_early=false", "hydra.run.dir=whole")
    assert costs(folder) == costs("whole") and json.loads((folder / "summary.json").read_text())["gap"] < 0.01
    events = EventAccumulator(str(folder)).Reload()
    for tag in ("convergence/cost", "convergence/gap", "convergence/gradient_norm", "convergence/step_size",
                "model/gradient_error", "error/rate", "time/learn_s"):  # fmt: skip
        assert [event.step for event in events.Scalars(tag)] == [0, 1, 2, 3]
    assert "uncertainty/rate" in events.Tags()["scalars"] and "figures/residual" in events.Tags()["images"]
    assert "already holds a run" in train("plant=servo", "hydra.run.dir=whole", check=False).stderr


def test_own_step_size_and_kernel_from_another_folder(own, tmp_path):
    overrides = "plant=servo optimizer=gradient step_size=halving kernel=rational_quadratic trials=3 hydra.run.dir=run"
    train("--config-dir", "project", *overrides.split(), cwd=tmp_path)
    steps = [row["step_size"] for row in csv.DictReader((tmp_path / "run/history.csv").read_text().splitlines())]
    assert steps[1:] == ["0.5", "0.25"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trails=3", "trails"),
        ("plant=servo plant.u_max=[1,2]", "u_max must have shape"),
        ("plant=servo +plant.colour=red", "colour"),
        ("plant=opaque", "cannot differentiate"),
        ("plant=servo step_size=constant", "no use for a schedule"),
        ("resume=nowhere", "holds no run"),
    ],
)
def test_mistakes_end_in_a_short_message(own, overrides, message):
    done = train(*overrides.split(), check=False)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr and len(done.stderr) < 700


def test_a_diverging_plant_keeps_its_finished_trials(project):
    done = train("experiment=paper", "step_size.size=1e4", "plant.horizon=500", "hydra.run.dir=run", check=False)
    assert done.returncode == 1 and "diverged" in done.stderr and "Traceback" not in done.stderr
    assert costs("run")[0] < costs("run")[-1] == float("inf")


def test_a_shadowed_config_is_refused(project):
    Path("plant/servo.yaml").rename("plant/arm.yaml")
    assert "name of a built-in config" in train("plant=arm", check=False).stderr


def test_a_parallel_sweep_survives_a_failed_job_and_is_ranked(own):
    overrides = "sweep=parallel plant=wild plant.growth=0,1e9 seed=0,1 trials=2 hydra.sweep.dir=sweep"
    python("-m", "lgoc.train", *overrides.split())
    train("plant=wild", "seed=1", "trials=2", "hydra.run.dir=alone")
    assert costs("alone") == costs(next(Path("sweep").glob("1_*")))
    assert "plant.growth=0" in launch("lgoc.compare", "sweep").stdout
    rows = list(csv.DictReader(Path("sweep/ranking.csv").read_text().splitlines()))
    assert [(row["runs"], row["failed"]) for row in rows] == [("2", "0"), ("2", "2")] and "diverged" in rows[1][
        "failure"
    ]
    assert Path("sweep/ranking.png").read_bytes().startswith(b"\x89PNG")


def test_the_slurm_preset_runs_through_the_local_executor(project):
    overrides = "sweep=slurm hydra/launcher=submitit_local plant=servo trials=2 hydra.sweep.dir=sweep"
    python("-m", "lgoc.train", *overrides.split())
    assert len(costs(next(Path("sweep").glob("0_*")))) == 2


def test_a_search_minimises_the_objective(project):
    overrides = "plant=servo optimizer=gradient model=nominal step_size=constant trials=3 objective=total_cost"
    train(
        "sweep=search",
        *overrides.split(),
        "step_size.size=interval(0.1,3)",
        "hydra.sweeper.n_trials=3",
        "hydra.sweep.dir=s",
    )
    best = float(re.search(r"best_value: (\S+)", Path("s/optimization_results.yaml").read_text())[1])
    assert best == pytest.approx(min(sum(costs(job)) for job in Path("s").glob("[0-9]_*")))


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", str(tmp_path), cwd=ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    code = (
        "import lgoc.config as c, lgoc.rig; print(c.CONFIGS); print(c.Recipe(['plant=arm']).compose()[0].plant.horizon)"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == [str(tmp_path / "site/lgoc/configs"), "300"]


@pytest.mark.parametrize("page", ["README.md", "docs/plants.md"])
def test_the_manuals_python_examples_run(project, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    exec("\n".join(blocks), scope := {})
    assert scope["learner"].best is not None


def test_the_quick_help_is_that_of_hydra():
    quick, full = (python("-m", "lgoc.train", *overrides, "--help").stdout for overrides in ([], ["seed=0"]))
    assert quick == full and "optimizer: gauss_newton, gradient\n" in quick
