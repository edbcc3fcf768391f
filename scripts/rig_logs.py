"""Learn from measured logs of a real double pendulum, and compare with the lab's own friction model.

Usage: python scripts/rig_logs.py FOLDER. docs/benchmarks.md says where the logs are published.
"""

import itertools
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import lgoc
from lgoc.experiment import Experiment, checked
from lgoc.runs.diagnostics import prediction_errors
from lgoc.runs.logs import LogFormat, read_log

NAMES = {"state_names": ["pos_meas1", "pos_meas2", "vel_meas1", "vel_meas2"], "input_names": ["tau_con1", "tau_con2"]}
# m1, m2, l1, r1, r2, I1, I2, Ir, as identified by the lab
DOUBLE = (0.55938, 0.604346, 0.3, 0.3, 0.183777, 0.0534708, 0.0239237, 7.659e-5)
PENDUBOT = (0.52346, 0.625568, 0.2, 0.2, 0.255693, 0.0318872, 0.0508698, 6.287e-5)
COULOMB = {DOUBLE: (0.093, 0.078), PENDUBOT: (0.16, 0.12)}


def field(x, u, body, friction=False):
    (m1, m2, l1, r1, r2, i1, i2, ir), (q1, q2, w1, w2), gear = body, x, 6
    u1, u2 = u - 0.001 * x[2:] - x.new_tensor(COULOMB[body]) * (100 * x[2:]).atan() if friction else u
    c, h, hang = m2 * l1 * r2 * q2.cos(), m2 * l1 * r2 * q2.sin(), 9.81 * m2 * r2 * (q1 + q2).sin()
    m11, m12, m22 = i1 + i2 + m2 * l1**2 + 2 * c + (gear**2 + 1) * ir, i2 + c - gear * ir, i2 + gear**2 * ir
    f1 = u1 + h * (2 * w1 + w2) * w2 - 9.81 * (m1 * r1 + m2 * l1) * q1.sin() - hang
    f2 = u2 - h * w1**2 - hang
    return torch.cat([x[2:], torch.stack([m22 * f1 - m12 * f2, m11 * f2 - m12 * f1]) / (m11 * m22 - m12**2)])


def problem(model, dt, **options):
    """Only the model matters here; the task is a placeholder."""
    return lgoc.Problem(model, [0] * 4, 100, dt, lgoc.TrackingCost(1, [1, 1]), **NAMES, **options)


def free_run_error(step, log):
    """RMS error of both angles after 100 rows, from every 25th row of angles smoothed over σ = 4 rows."""
    table = np.genfromtxt(log, delimiter=",", names=True)
    angles = np.column_stack([table["pos_meas1"], table["pos_meas2"]])
    torques = torch.from_numpy(np.column_stack([table["tau_con1"], table["tau_con2"]]))
    window = np.exp(-0.5 * (np.arange(-16, 17) / 4) ** 2)
    smooth = np.column_stack([np.convolve(np.pad(a, 16, "edge"), window / window.sum(), "valid") for a in angles.T])
    starts = np.arange(0, len(angles) - 100, 25)
    x = torch.from_numpy(np.hstack([smooth, np.gradient(smooth, 0.002, axis=0)])[starts])
    for k in range(100):
        x = step(x, torques[starts + k])
    return np.sqrt(((x[:, :2].numpy() - angles[starts + 100]) ** 2).mean(0))


def cross_validate(folder):
    logs, errors = sorted(folder.glob("double_pendulum_*.csv")), []
    models = [lgoc.discretize(partial(field, body=DOUBLE, friction=f), 0.002) for f in (False, True)]
    print("held out   nominal        lab's friction  lgoc           seconds")
    for held_out in logs:
        learner, began = lgoc.Learner(problem(models[0], 0.002)), time.perf_counter()
        for log in logs:
            if log != held_out:
                learner.add_data(*read_log(log, log.read_bytes(), learner.problem, LogFormat(), trial=False))
        learner.refit()
        seconds = time.perf_counter() - began
        errors.append([free_run_error(step, held_out) for step in (*map(torch.vmap, models), learner.predict)])
        print(f"{held_out.stem[-2:]:9}", *(f" {a:.4f} {b:.4f} " for a, b in errors[-1]), f"{seconds:6.1f}", flush=True)
    print("mean     ", *(f" {a:.4f} {b:.4f} " for a, b in np.mean(errors, 0)))


def pendubot(folder):
    """What `lgoc.rig check` reports for the nominal model, with and without the delay."""
    for friction, delay in itertools.product((True, False), range(4)):
        # The friction is stiff, so the steps are as short as the double pendulum's.
        model = lgoc.discretize(partial(field, body=PENDUBOT, friction=friction), 1 / 33, substeps=15)
        task = problem(model, 1 / 33, delay=delay)
        arrays = [read_log(log, log.read_bytes(), task, LogFormat(), False) for log in folder.glob("pendubot_*.csv")]
        logs = [Experiment(*checked(task, *pair)) for pair in arrays]
        moving, all_rows = prediction_errors(lgoc.Learner(task).memory.identifier, logs, 1)[0, :, 2:].numpy().round(3)
        name = "the lab's model" if friction else "frictionless"
        print(f"pendubot, {name}, delay {delay}: one-step velocity error {all_rows} rad/s, in motion {moving}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    pendubot(Path(sys.argv[1]))
    cross_validate(Path(sys.argv[1]))
