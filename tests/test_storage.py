import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import costs, delaying, learn, setup_of, small_plant, swing, whirl

import lgoc
from lgoc.plants import Noise
from lgoc.simulation import optimum


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def late():
    return delaying(small_plant(cost=lgoc.TrackingCost([10, 0.1], [0.01], x_ref=[1, 0]), u_min=-15, u_max=15), 2)


def noisy():
    plant = small_plant(measured=[0], horizon=60)
    plant.noise = Noise(sensor=1e-3)
    return plant


@pytest.mark.parametrize(
    ("plant", "options", "trials"),
    [
        (small_plant, {}, 4),
        (noisy, {"seed": 5, "model": lgoc.GP("rbf", angles=[0])}, 4),
        (small_plant, {"optimizer": "gradient", "step_size": lgoc.Constant(0.5), "keep": 2}, 14),
        (lambda: setup_of("plant=arm_lagged").plant, {}, 3),
        (late, {}, 3),
    ],
)
def test_saving_and_loading_at_every_turn_changes_no_cost(tmp_path, plant, options, trials):
    plant = plant()
    learner = lgoc.Learner(plant.problem, **options)
    for _ in range(trials):
        learn(plant, 1, learner).save(tmp_path)  # told, not yet learned
        learner = lgoc.Learner.load(tmp_path, plant.problem)
        learner.ask()
        learner.save(tmp_path)
        learner = lgoc.Learner.load(tmp_path, plant.problem)
    assert costs(learner) == costs(learn(plant, trials, **options))


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    learner, folder = learn(small_plant(), 2), tmp_path_factory.mktemp("original")
    learner.ask()
    learner.save(folder)
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def test_a_changed_model_is_relearned_from_the_raw_data(saved):
    edited = small_plant(swing(damping=3.0))
    learner = lgoc.Learner.load(saved, edited.problem)
    trial = learner.trials[-1]
    assert torch.allclose(learner.predict(trial.readings[:-1], trial.commands), trial.readings[1:], atol=2e-3)


def test_a_changed_cost_is_applied_to_old_trials(saved):
    problem = small_plant(goal=0.5).problem
    learner = lgoc.Learner.load(saved, problem)
    assert learner.history[1]["cost"] == float(problem.objective.value(learner.trials[1].path))
    assert learner.ask().info["predicted_cost"] == pytest.approx(optimum(small_plant(goal=0.5)), rel=0.02)


def test_trials_of_another_horizon_become_plain_data(saved):
    plant = small_plant(horizon=60)
    learner = lgoc.Learner.load(saved, plant.problem)
    assert learner.best is None and learner.model.gp
    learn(plant, 1, learner).save(saved)
    assert len(lgoc.Learner.load(saved, small_plant().problem).trials) == 2


def test_data_that_would_be_misread_are_refused(saved):
    with pytest.raises(lgoc.LgocError, match="measured"):
        lgoc.Learner.load(saved, small_plant(measured=[1, 0]).problem)


def test_saving_never_drops_experiments(saved):
    first, second = (lgoc.Learner.load(saved, small_plant().problem) for _ in range(2))
    learn(small_plant(), 1, first).save(saved)
    for other in (second, learn(small_plant(goal=2), 1)):
        with pytest.raises(lgoc.LgocError, match="would lose them"):
            other.save(saved)
    assert len(lgoc.Learner.load(saved, small_plant().problem).history) == 3


def test_own_code_must_be_passed_again(tmp_path):
    plant = small_plant()
    learn(plant, 1, model=plant.truth).save(tmp_path)
    with pytest.raises(lgoc.LgocError, match="pass model= again"):
        lgoc.Learner.load(tmp_path, plant.problem)
    assert len(lgoc.Learner.load(tmp_path, plant.problem, model=plant.truth).trials) == 1


@pytest.mark.parametrize("damage", ["newer", "truncated", "edited", "no manifest", "flipped", "missing"])
def test_a_damaged_or_newer_folder_is_refused_and_left_alone(saved, damage):
    manifest, data = (
        saved / "run.json",
        saved / "data" / json.loads((saved / "run.json").read_text())["experiments"][0]["file"],
    )
    text, content = manifest.read_text(), data.read_bytes()
    {
        "newer": lambda: manifest.write_text(text.replace('"format": 4', '"format": 5')),
        "truncated": lambda: manifest.write_text(text[:200]),
        "edited": lambda: manifest.write_text(text.replace('"trial": 1', '"trial": 7')),
        "no manifest": manifest.unlink,
        "flipped": lambda: data.write_bytes(content[:500] + bytes([content[500] ^ 1]) + content[501:]),
        "missing": data.unlink,
    }[damage]()
    before = snapshot(saved)
    with pytest.raises(lgoc.LgocError, match="newer format 5" if damage == "newer" else "damaged"):
        lgoc.Learner.load(saved, small_plant().problem)
    with pytest.raises(lgoc.LgocError):
        learn(small_plant(goal=2), 1).save(saved)
    assert snapshot(saved) == before


@pytest.mark.parametrize("failing", range(6))
def test_a_full_disk_at_any_write_loses_nothing(saved, monkeypatch, failing):
    learner, calls, fsync = learn(small_plant(), 1, lgoc.Learner.load(saved, small_plant().problem)), [], os.fsync

    def full(descriptor):
        calls.append(descriptor)
        if len(calls) > failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        learner.save(saved)
    assert len(lgoc.Learner.load(saved, small_plant().problem).history) in (2, 3)
    learner.save(saved)
    assert len(lgoc.Learner.load(saved, small_plant().problem).history) == 3


def stored(number, plant, folder):
    """The run of a format. Its folder must never be regenerated: it stands for what users have on disk."""
    shutil.copytree(Path(__file__).parent / f"format_{number}", folder / "run")
    return lgoc.Learner.load(folder / "run", plant.problem)


def test_a_folder_of_format_1_opens_whole(tmp_path):
    learner = stored(1, plant := noisy(), tmp_path)
    assert [e.trial for e in learner.memory.experiments] == [None, 0, 1] and len(learner.memory.withdrawn) == 1
    assert learner.options.seed == 4 and learner.best_trial.trial == 1 and learner.memory.proposal
    assert costs(learn(plant, 1, learner))[-1] < costs(learner)[0]


def test_a_trial_that_was_stored_as_cut_short_by_a_glitch_opens_whole(tmp_path, monkeypatch):
    plant = small_plant(horizon=100)
    plant.noise = Noise(sensor=[2e-3, 2e-2])
    with monkeypatch.context() as earlier:
        earlier.setattr("lgoc.model.identification.mend", lambda readings, *_: readings)
        learner = learn(plant, 1)
        outcome = plant.run(learner.ask(), np.random.default_rng(0))
        outcome.readings[-2:, 0] = 99999.0
        learner.tell(outcome.readings, outcome.commands)
        assert len(learner.trials[1].path) == 99
        learner.save(tmp_path)
    learner = learn(plant, 1, lgoc.Learner.load(tmp_path, plant.problem))
    assert learner.trials[1].readings.equal(outcome.readings) and len(learner.trials[1].path) == 101
    assert costs(learner)[-1] < costs(learner)[0]


def test_a_folder_of_format_2_opens_whole(tmp_path):
    """It holds the symmetries that were found."""
    learner = stored(2, plant := whirl(), tmp_path)
    assert not learner.memory.pending and learner.memory.proposal and len(learner.trials) == 1
    assert learner.model.features.symmetry.mirror and learner.model.features.angles == [0]
    assert learner.model.leftover(learner.trials[0]).abs().max() < 0.01
    assert costs(learn(plant, 2, learner))[-1] < costs(learner)[0]


def test_a_folder_of_format_3_opens_whole(tmp_path):
    """It holds a delay that was found."""
    learner = stored(3, plant := late(), tmp_path)
    assert not learner.memory.pending and learner.memory.proposal and learner.memory.identifier.problem.delay == 2
    assert learner.model.leftover(learner.trials[0]).abs().max() < 0.01
    assert costs(learn(plant, 1, learner))[-1] < costs(learner)[0]


def test_a_folder_of_format_4_opens_whole(tmp_path):
    """Its GP sees the states halfway through each step."""
    learner = stored(4, plant := small_plant(), tmp_path)
    assert not learner.memory.pending and learner.memory.proposal and len(learner.trials) == 1
    assert learner.model.leftover(learner.trials[0]).abs().max() < 1e-3
    assert costs(learn(plant, 1, learner))[-1] < costs(learner)[0]
