"""A learner's memory to and from a run folder. Arrays go into NumPy archives, the rest into JSON; no pickle."""

import io
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lgoc.errors import LgocError
from lgoc.experiment import Experiment, Plan
from lgoc.memory import Memory
from lgoc.model.identification import Identifier
from lgoc.model.lag import Lag
from lgoc.numerics.arrays import zeros
from lgoc.optim.situation import Proposal
from lgoc.options import Options
from lgoc.problem import Problem
from lgoc.storage import Folder

PLAN = ("inputs", "states", "gains")


def _pack(arrays: dict[str, Tensor]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **{name: array.numpy() for name, array in arrays.items()})
    return buffer.getvalue()


def _unpack(data: bytes) -> dict[str, Tensor]:
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        return {name: torch.from_numpy(archive[name]) for name in archive.files}


def _plan_arrays(prefix: str, plan: Plan | None) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": getattr(plan, name) for name in PLAN} if plan else {}


def _plan(prefix: str, arrays: dict[str, Tensor], info: dict[str, float]) -> Plan | None:
    if f"{prefix}.inputs" not in arrays:
        return None
    inputs, states, gains = (arrays[f"{prefix}.{name}"] for name in PLAN)
    return Plan(inputs, states, gains, info)


def _signals(problem: Problem) -> dict[str, Any]:
    return {"dt": problem.dt, "nx": problem.nx, "nu": problem.nu, "measured": problem.measured}


def _fingerprint(identifier: Identifier, probes: Tensor) -> Tensor:
    """Numbers that change with the model, the cost or the limits. Code is not stored, so its behaviour is compared."""
    problem, rest = identifier.stated, identifier.stated.at_rest()
    path = rest + probes[torch.arange(len(rest)) % len(probes)]
    values = identifier.base.step(probes, problem.steps[:1].expand(len(probes))) - probes[:, : problem.nx]
    parts = [problem.objective.gradient(path), problem.u_min, problem.u_max, problem.x_min, problem.x_max]
    parts.append(zeros(1, 1) if problem.u_init is None else problem.u_init + 1)
    weights = 2 + torch.arange(len(rest), dtype=torch.float64).sin()
    sums = [weights[: len(part)] @ part.nan_to_num(0.0, 0.0, 0.0) for part in parts]
    sums += [part.isfinite().sum(0).double() for part in parts]
    others = rest.new_tensor([problem.horizon, problem.delay, float(problem.objective.value(path))])
    return torch.cat([values.flatten(), *sums, problem.x0, problem.u_rate, others])


def _probes(memory: Memory) -> Tensor:
    """Points on and beside the data, at which the model is compared."""
    problem = memory.identifier.stated
    paths = [problem.at_rest()[:1]] + [problem.narrow(e.path[:-1]) for e in (memory.experiments + memory.pending)[-20:]]
    rows = torch.cat([path[:: 1 + len(path) // 16] for path in paths])
    wobble = torch.arange(rows.numel(), dtype=torch.float64).sin().view_as(rows)
    return torch.cat([rows, rows + 0.1 * wobble * (rows.abs().amax(0) + 1e-3)])


def save(memory: Memory, options: Options, folder: Folder) -> None:
    with folder.locked():
        identifier, proposal = memory.identifier, memory.proposal
        header = {"signals": _signals(identifier.stated), "options": options.describe()}
        if not folder.holds_run:  # so that the folder opens at every moment
            folder.commit(header | {"experiments": [], "withdrawn": [], "state": None, "history": [], "learned": 0})
        old = folder.manifest()
        if not {entry["file"] for entry in old["experiments"] + old["withdrawn"]} <= memory.files:
            raise LgocError(f"{folder.path} holds experiments that this learner lacks, and saving would lose them")

        def entry(e: Experiment) -> dict[str, Any]:
            if not folder.has(e.stored_as):
                arrays = {"readings": e.readings, "commands": e.commands, **_plan_arrays("plan", e.plan)}
                e.stored_as = folder.put(_pack(arrays | ({} if e.x0 is None else {"x0": e.x0})), ".npz")
            memory.files.add(str(e.stored_as))
            source = {key: value for key, value in e.source.items() if key != "copy" or folder.has(value)}
            return {"file": e.stored_as, "trial": e.trial, "source": source, "info": e.plan.info if e.plan else {}}

        probes = _probes(memory)
        state = {"probes": probes, "fingerprint": _fingerprint(identifier, probes)}
        state |= {"lag": probes.new_tensor(identifier.lag[:2]), "delay": torch.tensor(identifier.lag.delay)}
        state |= {"sensor_noise": identifier.smoother.noise, **identifier.model.state()}
        state |= _plan_arrays("issued", memory.issued) | _plan_arrays("next", proposal.plan if proposal else None)
        state |= _plan_arrays("aim", identifier.aim)
        for number, e in enumerate(memory.experiments):
            if len(e.process):
                state |= {f"path.{number}": e.path, f"process.{number}": e.process}
        manifest = header | {
            "experiments": [entry(e) for e in memory.experiments + memory.pending],
            "withdrawn": [entry(e) for e in memory.withdrawn],
            "state": folder.put(_pack(state), ".npz"),
            "history": memory.rows,
            "learned": len(memory.experiments),
            "best": best.trial if (best := memory.best) else None,
            "seen": identifier.seen,
            "fitted": identifier.fitted,
            "issued": memory.issued.info if memory.issued else {},
            "next": proposal and {"info": proposal.plan.info, "stop_reason": proposal.stop_reason},
        }
        folder.commit(manifest, old)


def experiments(folder: Folder, entries: list[dict[str, Any]]) -> list[Experiment]:
    """The raw experiments that entries of the manifest name."""
    result = []
    for entry in entries:
        arrays = _unpack(folder.read(entry["file"]))
        plan = _plan("plan", arrays, entry["info"])
        raw = arrays["readings"], arrays["commands"]
        result.append(Experiment(*raw, entry["trial"], plan, arrays.get("x0"), entry["source"], entry["file"]))
    return result


def check_signals(folder: Folder, manifest: dict[str, Any], problem: Problem) -> None:
    """Refuse a problem that would read the stored logs as something else."""
    old, new = manifest["signals"], _signals(problem)
    sensors = len(old["measured"]) == len(new["measured"]) and (
        old["nx"] != new["nx"] or old["measured"] == new["measured"]
    )
    if not (sensors and old["nu"] == new["nu"] and math.isclose(old["dt"], new["dt"])):
        raise LgocError(f"the data in {folder.path} have {old}, but the problem has {new}")


def restore(memory: Memory, options: Options, folder: Folder, manifest: dict[str, Any]) -> None:
    """Fill an empty memory. What was learned carries over only if problem and options are unchanged."""
    identifier = memory.identifier
    check_signals(folder, manifest, identifier.stated)
    if manifest["state"] is None:
        return
    state, told = _unpack(folder.read(manifest["state"])), experiments(folder, manifest["experiments"])
    if manifest["format"] == 1:
        state |= {"angles": torch.arange(0), "mirror": torch.tensor(False)}
    if manifest["format"] <= 2:
        state |= {"delay": torch.tensor(0)}
    if manifest["format"] <= 3:  # its GP was fitted at the start of each step
        state |= {"lead": torch.zeros_like(state["size"])}
    memory.withdrawn, memory.rows = experiments(folder, manifest["withdrawn"]), manifest["history"]
    memory.files = {str(e.stored_as) for e in told + memory.withdrawn}
    memory.issued = _plan("issued", state, manifest["issued"])

    same = manifest["signals"] == _signals(identifier.stated)
    if same:
        old, new = state["fingerprint"], _fingerprint(identifier, state["probes"])
        same = old.shape == new.shape and torch.allclose(old, new, rtol=1e-9, atol=0.0, equal_nan=True)
    if not same:  # what was predicted then says nothing about the model now
        for plan in (e.plan for e in told if e.plan):
            plan.info.clear()
    learned = 0
    if same and _essence(manifest["options"]) == _essence(options.describe()):
        learned, identifier.seen, identifier.fitted = manifest["learned"], manifest["seen"], manifest["fitted"]
        times, starts = map(tuple, state["lag"].tolist())
        if (lag := Lag(times, starts, int(state["delay"]))) != identifier.lag:
            identifier.set_lag(lag)
        identifier.smoother.noise, identifier.aim = state["sensor_noise"], _plan("aim", state, {})
        identifier.model.restore(state)
        if manifest["next"] and (plan := _plan("next", state, manifest["next"]["info"])):  # type: ignore[assignment]
            memory.proposal = Proposal(plan, manifest["next"]["stop_reason"])
    elif manifest["learned"] < manifest["seen"]:
        raise LgocError(
            f"the simulation in {folder.path} kept most trials as sums only, so it cannot be relearned for a changed "
            "problem or option; start a new run with learn_from"
        )
    for number, experiment in enumerate(told):
        identifier.prepare(experiment)
        if number < learned:
            # A release that judged another part of the log valid has stored an estimate that no longer fits.
            if len(state.get(f"path.{number}", ())) == len(experiment.path):
                experiment.path, experiment.process = state[f"path.{number}"], state[f"process.{number}"]
            identifier.assess(experiment)
    memory.experiments, memory.pending = told[:learned], told[learned:]


def _essence(options: dict[str, Any]) -> dict[str, Any]:
    """The options without those that leave what was learned valid."""
    model = options["model"]
    return options | {"model": model | {"device": None, "max_basis": None} if isinstance(model, dict) else model}
