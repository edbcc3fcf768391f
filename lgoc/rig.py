"""`python -m lgoc.rig`: learn a task on a real machine. Log files go in, plans come out."""

import argparse
import sys
from pathlib import Path

from lgoc import config
from lgoc.errors import LgocError
from lgoc.runs.status import describe
from lgoc.storage import Folder

COMMANDS = {
    "init": "start a run and write the first plan.csv",
    "tell": "learn from logs of the current plan, and write the next plan.csv",
    "seed": "learn from older logs of any length and start state",
    "check": "compare the nominal and the learned model on logs, without learning from them",
    "withdraw": "take back a log that was told by mistake",
    "plan": "write plan.csv again, after an edit of the model or the cost or an interrupted command",
    "status": "show the history",
}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="python -m lgoc.rig", description=__doc__)
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("folder", type=Path, metavar="DIR", help="the run folder")
        if name == "init":
            command.add_argument("overrides", nargs="*", help="as for lgoc.train, such as plant=NAME")
            command.add_argument("--config-dir", "-cd", help="a further folder with configs and modules")
        elif name in ("tell", "seed", "check"):
            command.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="a CSV file")
        elif name == "withdraw":
            command.add_argument("trial", metavar="TRIAL", help="a trial's number, or a label such as seed0")
    return top


def run(arguments: argparse.Namespace) -> None:
    folder = Folder(arguments.folder)
    if arguments.command == "init":
        if folder.holds_run:
            raise LgocError(f"{folder.path} already holds a run")
        own = [arguments.config_dir] if arguments.config_dir else []
        recipe = config.Recipe(arguments.overrides, str(Path.cwd()), own, rig=True)
    else:
        manifest = folder.verified()
        if arguments.command == "status":
            print(describe(folder.path, manifest))
            return
        recipe = config.Recipe.load(folder.path)
        if not recipe.rig and arguments.command != "check":
            raise LgocError(
                f"{folder.path} holds a simulation; start a rig's run with init and learn_from={folder.path}"
            )
    setup = config.build(*recipe.compose(), recipe, simulation=False)

    from lgoc.runs.logs import LogFormat
    from lgoc.runs.workbench import Workbench

    def workbench() -> Workbench:
        return Workbench(folder, setup.learner(folder.path), LogFormat(**setup.log), setup.settings)

    if arguments.command == "check":
        print(workbench().check(arguments.logs))
        return
    with folder.locked():
        bench = workbench()
        if arguments.command == "init":
            bench.learner.ask()  # a problem that cannot be planned leaves no run behind
            recipe.save(folder.path)
        elif arguments.command == "withdraw":
            bench.withdraw(arguments.trial)
        elif arguments.command != "plan":
            bench.store(arguments.logs, trial=arguments.command == "tell")
        bench.update()
        print(describe(folder.path, folder.manifest(), recent=8))


def main() -> None:
    top = parser()
    arguments, rest = top.parse_known_args()
    if rest and (arguments.command != "init" or any(word.startswith("-") for word in rest)):
        top.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse drops overrides that follow a flag
        arguments.overrides += rest
    try:
        run(arguments)
    except config.EXPECTED as error:
        sys.exit(f"error: {config.explain(error)}")


if __name__ == "__main__":
    main()
