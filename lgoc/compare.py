"""`python -m lgoc.compare DIR`: rank the runs of a sweep, and plot their costs."""

import argparse
import sys
from pathlib import Path

from lgoc.errors import LgocError
from lgoc.runs.status import align, number

PLOTTED = 10  # the best groups; more colours cannot be told apart


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lgoc.compare", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a sweep's folder, or any folder of runs")
    parser.add_argument("--by", choices=("best_cost", "total_cost"), default="best_cost", help="what to rank by")
    arguments = parser.parse_args()
    folder = arguments.folder

    from lgoc.runs import figures, sweep
    from lgoc.runs.tables import write_records

    try:
        groups = sweep.read_sweep(folder)
    except (LgocError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    rows = sweep.ranking(groups, arguments.by)
    write_records(folder / "ranking.csv", rows)
    best = {row["setting"]: sweep.curves(groups[row["setting"]]) for row in rows[:PLOTTED]}
    (folder / "ranking.png").write_bytes(figures.comparison(best))
    forms = {"best_cost": ".8g", "total_cost": ".6g", "gap": ".3%", "experiments": "g", "learn_s": ".2f"}
    table = [
        [number(value, forms[key]) if key in forms else str(value)[:70] for key, value in row.items()] for row in rows
    ]
    print(align([list(rows[0]), *table]))
    print(f"Medians over seeds. Written to {folder / 'ranking.csv'} and {folder / 'ranking.png'}")


if __name__ == "__main__":
    main()
