"""From Hydra's configs to a plant and a learner. Torch loads only when one of them is built."""

import gc
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lgoc.errors import LgocError
from lgoc.storage import Folder, write_atomically

if TYPE_CHECKING:
    from lgoc.learner import Learner
    from lgoc.plants.base import Plant

_PACKAGE = Path(__file__).resolve().parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
GROUPS = ("plant", "kernel", "optimizer", "step_size", "model", "experiment")
RECIPE = "recipe.json"


def _fresh(name: str) -> str:
    """Claim a new folder, so that runs started in the same second do not meet."""
    for number in count(1):
        path = Path(name if number == 1 else f"{name}_{number}")
        try:
            path.mkdir(parents=True)
            return str(path)
        except FileExistsError:
            continue
    raise AssertionError


OmegaConf.register_new_resolver("fresh", _fresh, use_cache=True, replace=True)
OmegaConf.register_new_resolver("slug", lambda text: re.sub(r"[^\w.=,+-]", "_", str(text))[:100], replace=True)


@dataclass
class Recipe:
    """How a run was configured. It is composed anew for each command, so edits to the user's files take effect."""

    overrides: list[str]
    directory: str = "."  # where the run was started; the user's modules and relative paths are found from there
    config_dirs: list[str] = field(default_factory=list)
    rig: bool = False

    def save(self, folder: Path) -> None:
        relative = replace(self, directory=os.path.relpath(self.directory, folder.resolve()))
        stored = asdict(relative) | {"absolute": os.path.abspath(self.directory)}
        write_atomically(folder / RECIPE, json.dumps(stored, indent=2).encode() + b"\n")

    @classmethod
    def load(cls, folder: Path) -> "Recipe":
        try:
            stored = json.loads((folder / RECIPE).read_bytes())
            # The run folder may have moved alone, or with the project: take the place that has the user's configs.
            places = [os.path.normpath(folder.resolve() / stored["directory"]), stored["absolute"]]
            own = [
                p for p in places if any(Path(p, d, g).is_dir() for d in [".", *stored["config_dirs"]] for g in GROUPS)
            ]
            directory = next(filter(os.path.isdir, [*own, *reversed(places)]), ".")
            return cls(list(stored["overrides"]), directory, stored["config_dirs"], stored["rig"])
        except FileNotFoundError:
            raise LgocError(f"{folder} holds no run that lgoc.rig or lgoc.train began: {RECIPE} is missing") from None
        except (ValueError, KeyError, TypeError) as error:
            raise LgocError(f"{folder / RECIPE} is damaged: {error}") from None

    @contextmanager
    def entered(self) -> Iterator[None]:
        with chdir(self.directory):
            sys.path[:0] = [path for path in map(os.path.abspath, [".", *self.config_dirs]) if path not in sys.path]
            yield

    def compose(self) -> tuple[DictConfig, dict[str, str]]:
        """The config, and the name chosen in each group."""
        with self.entered(), initialize_config_dir(str(CONFIGS), version_base="1.3"):
            search = json.dumps(
                [f"file://{os.path.abspath(path)}" for path in [".", *self.config_dirs]], ensure_ascii=False
            )
            cfg = compose("config", [*self.overrides, f"hydra.searchpath={search}"], return_hydra_config=True)
            return cfg, dict(cfg.hydra.runtime.choices)


@dataclass
class Setup:
    """Everything that a config describes."""

    plant: "Plant"
    options: dict[str, Any]  # keywords for `Learner`
    log: dict[str, Any]  # keywords for `LogFormat`
    settings: dict[str, Any]  # what tells this run from others, for tables
    learn_from: Path | None

    def learner(self, folder: Path) -> "Learner":
        """The learner stored in `folder`, or a new one."""
        from lgoc import checkpoint
        from lgoc.learner import Learner

        if Folder(folder).holds_run:
            return Learner.load(folder, self.plant.problem, **self.options)
        learner = Learner(self.plant.problem, **self.options)
        if self.learn_from:
            source = Folder(self.learn_from)
            manifest = source.verified()
            checkpoint.check_signals(source, manifest, self.plant.problem)
            for experiment in checkpoint.experiments(source, manifest["experiments"]):
                learner.add_data(experiment.readings, experiment.commands)
        return learner


@cache
def _load_libraries() -> None:
    """They leave many objects and no garbage. Searching those, during a run and at its exit, would take a second."""
    gc.disable()
    try:
        import_module("lgoc.runs.report")
        import_module("lgoc.numerics.lanes").workspace(1, 1)  # loads the rest of Numba, as any compiled call will
        import_module("torch").broadcast_shapes((), ())  # loads SymPy, as any GP will
        gc.freeze()
    finally:
        gc.enable()


def build(cfg: DictConfig, choices: dict[str, str], recipe: Recipe, simulation: bool) -> Setup:
    _load_libraries()
    import torch

    from lgoc.model.settings import GP
    from lgoc.plants.base import Noise, Plant
    from lgoc.problem import Problem, whole_number

    torch.set_num_threads(whole_number(cfg.threads, "threads", 1, 1024))
    with recipe.entered():
        _refuse_shadowed(choices, [".", *recipe.config_dirs])
        spec = _plain(cfg.plant)
        noise, log, _ = spec.pop("noise"), spec.pop("log"), spec.pop("feedback", None)
        plant = instantiate({key: value for key, value in spec.items() if value is not None}, _convert_="all")
        plant = Plant(plant) if isinstance(plant, Problem) else plant
        if not isinstance(plant, Plant):
            raise LgocError(f"plant._target_ must return a lgoc.Problem or a lgoc.plants.Plant, got {plant!r:.60}")
        if any(noise.values()):
            plant.noise = Noise(**noise)
        kernel = _plain(cfg.kernel)
        name = kernel.pop("name", None)
        factory = instantiate(kernel, _partial_=True, _convert_="all") if "_target_" in kernel else name
        step_size = instantiate(cfg.step_size, _convert_="all")
        learn_from = Path(cfg.learn_from).resolve() if cfg.learn_from else None

    model: Any = GP(factory, device=cfg.device, **_plain(cfg.gp))
    if cfg.model.name == "oracle":
        if not simulation or plant.hidden:
            raise LgocError("model=oracle needs a simulated plant whose true state is the problem's")
        model = plant.dynamics
    elif cfg.model.name != "gp":
        model = cfg.model.name
    if cfg.model.name != "gp" and cfg.device != "cpu":
        raise LgocError(f"device={cfg.device} moves the GP, and model={cfg.model.name} has none")
    options = {"model": model, "optimizer": cfg.optimizer.name, "step_size": step_size, "feedback": cfg.feedback}
    options |= {"smooth": cfg.smooth, "seed": cfg.seed, "keep": cfg.keep if simulation else None}
    settings = {group: choices.get(group) or "none" for group in GROUPS} | {"seed": cfg.seed}
    others = [word for word in recipe.overrides if word.partition("=")[0] not in {*settings, "sweep"}]
    settings["overrides"] = " ".join(word for word in others if not word.startswith("hydra"))
    return Setup(plant, options, log, settings, learn_from)


def _plain(node: DictConfig) -> dict[str, Any]:
    return OmegaConf.to_container(node, resolve=True)  # type: ignore[return-value]


def _refuse_shadowed(choices: dict[str, str], folders: Sequence[str]) -> None:
    """Hydra would silently prefer the built-in file to a user's of the same name."""
    for name in (f"{group}/{choices.get(group)}.yaml" for group in GROUPS):
        for own in (Path(folder) / name for folder in folders):
            if own.exists() and (CONFIGS / name).exists() and not own.samefile(CONFIGS / name):
                raise LgocError(f"{own} has the name of a built-in config, which would win: rename it")


EXPECTED = (LgocError, HydraException, OmegaConfBaseException, YAMLError, OSError)


def explain(error: BaseException) -> str:
    """A short message for an error that is the user's to fix."""
    if isinstance(error, InstantiationException):
        cause = error
        while cause.__cause__ and not isinstance(cause, LgocError):
            cause = cause.__cause__  # type: ignore[assignment]
        if isinstance(cause, LgocError):
            return str(cause)
        return f"{str(error).splitlines()[0].split(', set env')[0].rstrip(':')}: {type(cause).__name__}: {cause}"
    return str(error).split("\nConfig search path")[0].strip()
