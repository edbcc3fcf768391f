"""`python -m lgoc.train [overrides]`: learn a task on a simulated plant."""

import math
import sys
from pathlib import Path
from string import Template

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lgoc import config
from lgoc.errors import LgocError
from lgoc.storage import Folder

OBJECTIVES = ("best_cost", "total_cost")


def train(cfg: DictConfig, choices: dict[str, str], recipe: config.Recipe, folder: Path) -> float:
    """Start or continue the run in `folder`, and return its objective."""
    setup = config.build(cfg, choices, recipe, simulation=True)

    from lgoc.problem import whole_number
    from lgoc.simulation import simulate

    trials = whole_number(cfg.trials, "trials", 1, 10_000_000)
    if cfg.objective not in OBJECTIVES:
        raise LgocError(f"objective must be one of {', '.join(OBJECTIVES)}, got {cfg.objective!r}")
    with Folder(folder).locked():
        learner = setup.learner(folder)
        recipe.save(folder)
        summary = simulate(setup.plant, learner, folder, trials, cfg.stop_early, setup.settings)
    gap = f", {summary['gap']:.3%} above the optimum" if math.isfinite(summary["gap"]) else ""
    print(
        f"Experiments: {summary['experiments']}; {summary['stop_reason']}\n"
        f"Best: trial {summary['best_trial']}, cost {summary['best_cost']:.8g}{gap}\n"
        f"Results are in {folder}; see them with: tensorboard --logdir {folder.parent}"
    )
    return float(summary[cfg.objective])


@hydra.main(config_path=str(config.CONFIGS), config_name="config", version_base="1.3")
def job(cfg: DictConfig) -> float:
    run = HydraConfig.get()
    folder = Path(run.runtime.output_dir)
    own = [source.path for source in run.runtime.config_sources if source.provider == "command-line"]
    recipe = config.Recipe(list(run.overrides.task), run.runtime.cwd, own)
    try:
        if Folder(folder).holds_run:
            raise LgocError(f"{folder} already holds a run: continue it with resume={folder}, or choose another folder")
        if run.mode == RunMode.MULTIRUN:  # so that even a job that is killed shows up in its sweep
            recipe.save(folder)
        return train(cfg, dict(run.runtime.choices), recipe, folder)
    except Exception as error:
        message = config.explain(error) if isinstance(error, config.EXPECTED) else repr(error)
        if run.mode == RunMode.MULTIRUN:
            from lgoc.runs.sweep import mark_failed

            print(f"{folder}: failed: {message}", file=sys.stderr)
            mark_failed(folder, message)
            return math.inf
        if isinstance(error, config.EXPECTED):
            sys.exit(
                f"error: {message}" + (f"\nFinished trials are kept in {folder}" if Folder(folder).holds_run else "")
            )
        raise


def resume(folder: Path, overrides: list[str]) -> None:
    """Continue a run as it was configured, with further overrides on top."""
    try:
        if Folder(folder).holds_run:
            Folder(folder).verified()
        recipe = config.Recipe.load(folder)
        if recipe.rig:
            raise LgocError(f"{folder} holds a rig's measurements, which simulated trials must not join")
        keys = {override.lstrip("+").partition("=")[0] for override in overrides}
        recipe.overrides = [o for o in recipe.overrides if o.lstrip("+").partition("=")[0] not in keys] + overrides
        train(*recipe.compose(), recipe, folder)
    except config.EXPECTED as error:
        sys.exit(f"error: {config.explain(error)}")


def usage() -> str:
    """The text of Hydra's help, which itself spends most of a second on listing the groups."""
    cfg, _ = config.Recipe([]).compose()
    groups = {path.name: sorted(file.stem for file in path.glob("*.yaml")) for path in sorted(config.CONFIGS.iterdir())}
    return Template(cfg.hydra.help.template).substitute(
        APP_CONFIG_GROUPS="".join(f"{group}: {', '.join(names)}\n" for group, names in groups.items() if names),
        CONFIG=OmegaConf.to_yaml(OmegaConf.masked_copy(cfg, [str(key) for key in cfg if key != "hydra"])),
    )


def main() -> None:
    folder = next((argument for argument in sys.argv[1:] if argument.startswith("resume=")), None)
    try:
        if sys.argv[1:] in (["--help"], ["-h"]):
            print(usage())
        elif folder is None:
            job()
        elif any(argument.startswith(("-", "hydra.")) for argument in sys.argv[1:]):
            sys.exit("error: resume continues one run in its own folder, so it takes no flags or hydra settings")
        else:
            resume(Path(folder.removeprefix("resume=")), [argument for argument in sys.argv[1:] if argument != folder])
    except KeyboardInterrupt:
        sys.exit("interrupted; continue from the last checkpoint with resume=<run folder>")


if __name__ == "__main__":
    main()
