"""lgoc beside its peers on the same work, and how it scales.

Usage: python scripts/speed.py [scale] [startup] [paper] [solve] [fit] [gpu]. Needs the extra "peers".
A ratio is the peer's time over lgoc's, so above one lgoc is faster. Answers must agree, or the script stops.
"""

import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path

import gpytorch
import numpy as np
import torch

import lgoc
from lgoc import config
from lgoc.model import hyperparameters, kernels
from lgoc.model.gp import ResidualGP
from lgoc.numerics.arrays import normal, stretch, zeros
from lgoc.numerics.rollout import rollout
from lgoc.optim.forecast import to_plan
from lgoc.optim.shooting import solve as solve_learned
from lgoc.optim.subproblem import Limits, lq_gains
from lgoc.runs.tables import write_table
from lgoc.simulation import run_trial

PEERS = Path(__file__).parent / "peers"
CORES = min(os.cpu_count(), 4)


def timed(action, repeats=1):
    """The result and the median seconds."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = action()
        seconds.append(time.perf_counter() - began)
    return result, float(np.median(seconds))


def in_turns(*actions, rounds, repeats=3):
    """The median seconds of each action. They take turns, so that the machine's drifting speed meets all alike."""
    return np.median([[timed(action, repeats)[1] for action in actions] for _ in range(rounds)], 0)


def launch(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment)


def process(*arguments, **environment):
    """Output, seconds and peak megabytes of a Python process."""
    began = time.perf_counter()
    child = launch(*arguments, **environment)
    output, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
    assert status == 0, arguments
    return output.decode(), time.perf_counter() - began, usage.ru_maxrss / 1024


def in_slices(*commands, **environment):
    """Output and running seconds of Python processes. Each in turn runs for half a second, while the others pause."""
    with ExitStack() as stack:
        seconds = {}
        for command in commands:
            child = stack.enter_context(launch(*command, **environment))
            stack.callback(child.kill)
            child.send_signal(signal.SIGSTOP)
            seconds[child] = 0.0
        while running := [child for child in seconds if child.returncode is None]:
            for child in running:
                began = time.perf_counter()
                child.send_signal(signal.SIGCONT)
                try:
                    assert child.wait(0.5) == 0, child.args
                except subprocess.TimeoutExpired:
                    child.send_signal(signal.SIGSTOP)
                seconds[child] += time.perf_counter() - began
        return [(child.stdout.read().decode(), total) for child, total in seconds.items()]


def history_of(folder):
    rows = csv.DictReader(Path(folder, "history.csv").read_text().splitlines())
    return [{name: float(value or "nan") for name, value in row.items()} for row in rows]


def train(overrides, **environment):
    """History, seconds, peak megabytes and megabytes on disk of a run of lgoc.train."""
    with tempfile.TemporaryDirectory() as folder:
        _, seconds, memory = process("-m", "lgoc.train", f"hydra.run.dir={folder}", *overrides.split(), **environment)
        disk = sum(file.stat().st_size for file in Path(folder).rglob("*")) / 2**20
        return history_of(folder), seconds, memory, disk


def setup_of(*overrides):
    recipe = config.Recipe([f"threads={CORES}", *overrides])
    return config.build(*recipe.compose(), recipe, simulation=True)


def paper():
    """The whole run alone, then in turns with the peers. A shorter one takes out the time to start and to end."""
    history, seconds, memory, disk = train("experiment=paper")
    print(f"paper: whole run {seconds:.0f} s, {memory:.0f} MB, {disk:.1f} MB on disk, gap {history[-1]['gap']:.3%}")
    names, command = ("jax", "numba"), ("-m", "lgoc.train", "experiment=paper")
    with tempfile.TemporaryDirectory() as folder:
        (_, short), (_, long), *peers = in_slices(
            *((*command, f"trials={n}", f"hydra.run.dir={folder}/{n}") for n in (1001, 6001)),
            *((PEERS / f"{name}_algorithm2.py", 6001) for name in names),
            OPENBLAS_NUM_THREADS="1",
        )
        history = history_of(f"{folder}/6001")
    times = {"lgoc learn": np.median([row["learn_s"] for row in history]), "lgoc wall": (long - short) / 5000}
    for name, (output, _) in zip(names, peers, strict=True):
        peer = json.loads(output)
        assert abs(history[-1]["cost"] / peer["cost"] - 1) < 0.002
        times |= {f"{name} learn": peer["learn_s"], f"{name} wall": peer["learn_s"] + peer["experiment_s"]}
    for peer, work in (("jax", "learn"), ("jax", "wall"), ("numba", "wall")):
        ours, theirs = (1e3 * times[f"{who} {work}"] for who in ("lgoc", peer))
        print(f"paper, {work}: lgoc {ours:.2f} ms, {peer} {theirs:.2f} ms (ratio {theirs / ours:.2f})")
    print(f"paper, last trials over those around the hundredth: {ageing():.2f}")


def ageing():
    """The time of a trial in an old run over that in a young one."""
    setup = setup_of("experiment=paper", "threads=1")
    torch.set_num_threads(1)
    runs = [lgoc.Learner(setup.plant.problem, **setup.options) for _ in range(2)]

    def advance(learner, trials):
        for _ in range(trials):
            run_trial(setup.plant, learner)
            learner.step()

    advance(runs[0], 5900)
    advance(runs[1], 50)
    late, early = in_turns(*(partial(advance, run, 1) for run in runs), rounds=10, repeats=10)
    return late / early


def learned_problem(name, trials):
    """A GP with given hyperparameters on some trials, which every solver can evaluate, lgoc's solve and its cost."""
    from peers.learned_problem import LearnedProblem

    plant = setup_of(f"plant={name}").plant
    problem, teacher = plant.problem, lgoc.Learner(plant.problem)
    for _ in range(trials):
        run_trial(plant, teacher)
    sizes = teacher.model.features.sizes
    scales, signal = (
        torch.cat([4 * sizes[: problem.nx], 30 * sizes[problem.nx :]]),
        float(teacher.model.outputs.size.max()),
    )
    learner = lgoc.Learner(problem, model=lgoc.GP("rbf", lengthscales=scales, signal=signal, noise=0.02 * signal))
    for trial in teacher.trials:
        learner.add_data(trial.readings, trial.commands)
    gp, guess, objective = learner.model.gp, teacher.trials[-1].path, problem.objective
    stage, terminal = objective.hessian(guess).diagonal(dim1=1, dim2=2) / 2
    arrays = scales, gp.basis[0] / scales, signal**2 * gp.weights[0], stage, terminal[: problem.nx], objective.reference
    exported = LearnedProblem(
        name, problem.dt, *(a.numpy() for a in (*arrays, problem.u_min[0], problem.u_max[0], guess))
    )

    def ours():
        return solve_learned(learner.model, objective, Limits(problem), [guess], lgoc.Armijo())[0]

    # The answer is judged as the iLQR's is: by a rollout of the model, with clipped inputs.
    solution = ours()
    plan, path = to_plan(solution, lq_gains(solution.jacobian, objective.hessian(guess)))
    return exported, ours, float(objective.value(rollout(learner.model, plan.loop(problem), path)[0]))


def solve():
    """Three instances of each plant, since every solver's iteration count depends much on the data."""
    from peers import casadi_nlp, jax_ilqr

    peers = {
        "JAX iLQR": lambda p: jax_ilqr.prepare(p, 1e-6),
        "IPOPT": lambda p: casadi_nlp.prepare(p, 1e-6, "ipopt"),
        "Fatrop": lambda p: casadi_nlp.prepare(p, 1e-6, "fatrop"),
    }
    for name, trials in product(("pendulum", "arm", "quadrotor"), (2, 3, 4)):
        problem, ours, cost = learned_problem(name, trials)
        print(f"{name} after {trials} trials, {len(problem.basis)} basis points: cost {cost:.8g}", flush=True)
        for peer, prepare in peers.items():
            theirs, set_up = timed(partial(prepare, problem))
            excess = cost / theirs() - 1
            assert abs(excess) < 2e-5
            seconds, their_seconds = in_turns(ours, theirs, rounds=7 if "JAX" in peer else 1)
            print(
                f"  lgoc {1e3 * seconds:.1f} ms, {peer} {1e3 * their_seconds:.1f} ms "
                f"(ratio {their_seconds / seconds:.2f}), set-up {set_up:.1f} s; lgoc's cost {excess:+.1e}",
                flush=True,
            )


def regression(points):
    """Twelve smooth outputs of 16 inputs, each depending on a few."""
    generator = torch.Generator().manual_seed(0)
    z = torch.randn(points, 16, generator=generator, dtype=torch.float64)
    y = torch.stack([z[:, i].sin() + 0.5 * z[:, i + 1] * z[:, i + 2].cos() for i in range(12)], 1)
    return z, y + 0.05 * torch.randn(points, 12, generator=generator, dtype=torch.float64)


def new_gp():
    gp = ResidualGP(kernels.rbf(16, torch.Size([12])), 16, 12, 256, torch.tensor(1e-6, dtype=torch.float64))
    gp.likelihood.raw_noise.data.fill_(-4.0)
    return gp


def fit():
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood
    from gpytorch.priors import LogNormalPrior

    torch.set_num_threads(CORES)
    z, y = regression(200)

    def evidence(gp):
        return float(hyperparameters.evidence(gp, z, y, torch.arange(12))[0].sum())

    def ours():
        hyperparameters.fit(gp := new_gp(), z, y)
        return gp

    def theirs():
        """The same kernel, start and prior; a log-normal of mode v is lgoc's Gaussian on the logarithm."""
        gp, width = new_gp().requires_grad_(True), hyperparameters.PRIOR_WIDTH
        for module, name in (
            (gp.covar_module, "outputscale"),
            (gp.covar_module.base_kernel, "lengthscale"),
            (gp.likelihood.noise_covar, "noise"),
        ):
            centre = getattr(module, f"raw_{name}").detach().flatten()[0]
            module.register_prior(f"{name}_prior", LogNormalPrior(centre + width**2, centre.new_tensor(width)), name)
        model = SingleTaskGP(z, y, likelihood=gp.likelihood, covar_module=gp.covar_module, outcome_transform=None,
                             mean_module=gpytorch.means.ZeroMean(torch.Size([12])))  # fmt: skip
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        return gp

    (mine, seconds), (peer, their_seconds) = timed(ours, 3), timed(theirs, 3)
    print(f"fit: lgoc {seconds:.2f} s, BoTorch {their_seconds:.2f} s (ratio {their_seconds / seconds:.2f}); "
          f"negative log likelihood {evidence(mine):.1f} and {evidence(peer):.1f}")  # fmt: skip
    assert evidence(mine) < evidence(peer) + 12, "more than one nat per output apart"


def scale():
    for name in ("pendulum", "pendulum_state_bound", "pendulum_noisy"):
        runs = [
            train(f"plant={name} trials=4 stop_early=false plant.horizon={T} plant.dt={10 / T}")
            for T in (10_000, 100_000)
        ]
        short, long = (sum(row["learn_s"] + row["experiment_s"] for row in run[0]) for run in runs)
        print(
            f"{name}, 10 × horizon: {long / short:.1f} × ({short:.1f} to {long:.1f} s), {runs[1][2]:.0f} MB", flush=True
        )
    for name in ("arm", "arm_state_bound", "arm_delayed"):
        runs = [train(f"plant={name} trials={n} stop_early=false") for n in (20, 200)]
        short, long = (sum(row["learn_s"] + row["experiment_s"] for row in run[0]) for run in runs)
        print(
            f"{name}, 10 × trials: {long / short:.1f} × ({short:.1f} to {long:.1f} s), "
            f"{runs[0][2]:.0f} to {runs[1][2]:.0f} MB",
            flush=True,
        )
    history, seconds, memory, _ = train("plant=chain trials=5")
    print(f"chain: gaps {[round(row['gap'], 4) for row in history]}, {seconds:.0f} s, {memory:.0f} MB")


def startup():
    with tempfile.TemporaryDirectory() as cache:
        print(f"first run after installing: {train('', NUMBA_CACHE_DIR=cache)[1]:.1f} s")
    for name in ("pendulum", "arm", "quadrotor"):
        needed = next(number for number, row in enumerate(train(f"plant={name}")[0], 1) if row["gap"] <= 1e-3)
        runs = (partial(train, f"plant={name} {limit}") for limit in (f"trials={needed}", ""))
        short, whole = in_turns(*runs, rounds=5, repeats=1)
        print(f"{name}: {short:.1f} s to a gap of 0.1%, figures included; {whole:.1f} s until it stops", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        plant, log, run = setup_of("plant=pendulum_noisy").plant, Path(folder, "log.csv"), Path(folder, "run")
        process("-m", "lgoc.rig", "init", run)
        for trial in range(3):
            outcome = plant.run(lgoc.Learner.load(run, plant.problem).ask(), np.random.default_rng(trial))
            rows = torch.cat([1e-3 * plant.problem.steps[:, None].double(), outcome.readings[:-1], outcome.commands], 1)
            write_table(log, ["time", *plant.problem.names], rows.tolist())
            print(f"rig tell of noisy log {trial}: {process('-m', 'lgoc.rig', 'tell', run, log)[1]:.1f} s")
        for arguments in (("lgoc.rig", "status", run), ("lgoc.rig", "--help"), ("lgoc.train", "--help")):
            print(f"{' '.join(arguments[:2])}: {timed(partial(process, '-m', *arguments), 5)[1]:.2f} s")
    jobs = "plant=arm seed=range(24)"
    with tempfile.TemporaryDirectory() as folder:
        one, two = (
            process("-m", "lgoc.train", mode, *jobs.split(), f"hydra.sweep.dir={folder}/{n}")[1]
            for n, mode in enumerate(("-m", "sweep=parallel"))
        )
    print(f"24 jobs: {one:.1f} s in a row, {two:.1f} s in parallel ({one / two:.2f} ×)")


def chain_logs(count):
    """The chain, whose 12 speeds err, and logs of 1,000 steps under smooth random forces."""
    plant, rng = setup_of("plant=chain").plant, np.random.default_rng(0)
    problem, rest = plant.problem, zeros(1001, plant.problem.nx)
    plans = (
        lgoc.Plan(inputs, rest, zeros(1000, problem.nu, problem.nx))
        for inputs in 4 * stretch(normal(rng, count, 30, problem.nu), 1000)
    )
    return problem, [plant.run(plan, rng) for plan in plans]


def gpu():
    """Refits with 12 outputs and 100,000 points. The CPU runs on one thread and on all, and the faster counts."""
    (z, y), (problem, (fresh, *logs)) = regression(100_000), chain_logs(101)

    def gp_alone(device):
        gp, inputs, targets = new_gp().to(device), z.to(device), y.to(device)
        gp.forget()
        hyperparameters.fit(gp, inputs[:200], targets[:200])
        gp.add(inputs, targets)
        return gp.mean(inputs[:1000]).cpu()

    def whole_refit(device):
        learner = lgoc.Learner(problem, model=lgoc.GP(device=device))
        for log in logs:
            learner.add_data(log.readings, log.commands)
        assert learner.model.gp.outputs == 12
        rows = fresh.path[:-1]
        return learner.predict(*rows.split([problem.nx, problem.nu], 1)) - problem.nominal.step(rows, problem.steps)

    for work in (gp_alone, whole_refit):
        times = {}
        for threads in (1, os.cpu_count()):
            torch.set_num_threads(threads)
            expected, times[threads] = timed(partial(work, "cpu"))
        print(f"{work.__name__}: CPU {' and '.join(f'{s:.2f} s on {n} threads' for n, s in times.items())}", flush=True)
        if torch.cuda.is_available():
            result, seconds = timed(partial(work, "cuda"), 5)
            difference = float((result - expected).abs().max() / expected.abs().max())
            print(f"  GPU {seconds:.2f} s (ratio {min(times.values()) / seconds:.1f}); differs by {difference:.1e}")
            assert difference < 1e-4


if __name__ == "__main__":
    # A child process inherits the peak memory of this one, so the parts that report memory come first.
    parts = {part.__name__: part for part in (scale, startup, paper, solve, fit, gpu)}
    for choice in sorted(sys.argv[1:], key=list(parts).index) or parts:
        parts[choice]()
