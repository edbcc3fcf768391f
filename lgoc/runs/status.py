"""The history of a run in words, from its manifest alone, so that it needs no torch."""

import math
from pathlib import Path
from typing import Any


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text)


def align(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(printable("  ".join(map(str.ljust, row, widths)).rstrip()) for row in rows)


def number(value: float | None, form: str) -> str:
    return "-" if value is None or not math.isfinite(value) else format(value, form)


def describe(folder: Path, manifest: dict[str, Any], recent: int | None = None) -> str:
    history, entries = manifest["history"], manifest["experiments"]
    names = {entry["trial"]: entry["source"].get("name", "") for entry in entries}
    whole = [row for row in history if math.isfinite(row["cost"])]
    table = [["trial", "cost", "predicted", "vs first", "over bounds", "model error", "log"]]
    for row in history[-recent if recent else 0 :]:
        cost = "cut short" if math.isinf(row["cost"]) else number(row["cost"], ".7g")
        change = (row["cost"] - whole[0]["cost"]) / abs(whole[0]["cost"] or math.nan) if whole else None
        figures = [
            number(row.get("predicted_cost"), ".7g"),
            number(change, "+.1%"),
            number(row.get("violation"), ".2%"),
        ]
        table.append(
            [str(row["trial"]), cost, *figures, number(row.get("model_error"), ".1%"), names.get(row["trial"], "")]
        )
    lines = [align(table)] if history else ["No trials yet."]
    if any("model_error" in row for row in history):
        lines.append("(model error: one step ahead on that log before learning it, relative to the nominal model's)")
    for kind, listed in (("", [e for e in entries if e["trial"] is None]), ("withdrawn: ", manifest["withdrawn"])):
        for source in (entry["source"] for entry in listed):
            lines.append(printable(f"{kind}{source.get('label', 'data')}  {source.get('name', '')}"))
    if manifest.get("best") is not None:
        lines.append(f"Best so far: trial {manifest['best']}, in {folder / 'best_plan.csv'}")
    upcoming = manifest.get("next")
    if not upcoming or manifest["learned"] < len(entries):
        lines.append(f"All logs are stored, but plan.csv is out of date. Run: python -m lgoc.rig plan {folder}")
    elif upcoming["stop_reason"]:
        lines.append(f"Stop here; {upcoming['stop_reason']}")
    else:
        expected = number(upcoming["info"].get("predicted_cost"), ".7g")
        lines.append(f"Go on: run {folder / 'plan.csv'} (predicted cost {expected}) and tell its log.")
    return "\n".join(lines)
