"""Text tables as people save them, and as lgoc writes them."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from charset_normalizer import from_bytes

from lgoc.errors import LgocError
from lgoc.storage import write_atomically

MAX_BYTES = 256 * 2**20
HEADER_LINES = 500  # how far down the header may be
SEPARATORS = ",;\t| "
MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d*)?") for mark, other in (",.", ".,")}


def read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise LgocError(f"{path}: no such file")
    if path.stat().st_size > MAX_BYTES:
        raise LgocError(f"{path}: larger than the limit of {MAX_BYTES // 2**20} MB")
    return path.read_bytes()


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.strip().lstrip("#").casefold())


def read_columns(path: Path, data: bytes, wanted: Sequence[Sequence[str]]) -> tuple[np.ndarray, np.ndarray]:
    """The wanted columns (rows, len(wanted)), each given by the names it may have, and the line number of each row.

    Empty cells become NaN. Titles, a row of units, comments and empty rows are skipped.
    """
    text = from_bytes(data).best()
    if text is None or data.startswith(b"PK\x03\x04"):
        raise LgocError(f"{path}: not a text table; save it as CSV")
    lines = str(text).lstrip("\ufeff").splitlines()
    start, separator, header, positions = _header(path, lines, wanted)
    cells: list[list[str]] = []
    numbers = []
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
    try:
        rows = [(start + 1 + reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise LgocError(f"{path}, row {start + 1 + reader.line_num}: {error}") from None
    for number, row in rows:
        picked = [row[i].strip() if i < len(row) else "" for i in positions]
        if row[0].lstrip().startswith("#") or row == header:
            continue
        if not cells and not any(re.match(r"[-+−]?[.,]?\d", cell) or cell.lower() == "nan" for cell in picked):
            continue
        if any(cell.strip() for cell in row[len(header) :]):
            raise LgocError(f"{path}, row {number}: {len(row)} cells under {len(header)} names; check the separator")
        if len(row) <= max(i for i, name in enumerate(header) if name.strip()) and number == rows[-1][0]:
            picked = picked if len(row) > max(positions) + 1 else [""] * len(picked)  # the logger died mid-line
        cells.append(picked)
        numbers.append(number)
    if not cells:
        raise LgocError(f"{path}: no data rows below the header in row {start + 1}")
    try:
        return np.array(cells, dtype=np.float64), np.array(numbers)
    except ValueError:
        return _localised(path, cells, numbers, [header[i] for i in positions]), np.array(numbers)


def _header(path: Path, lines: list[str], wanted: Sequence[Sequence[str]]) -> tuple[int, str, list[str], list[int]]:
    """The first line that names every wanted column: its number, separator and cells, and where those columns are."""
    keys = [{_key(name) for name in names} for names in wanted]
    closest: tuple[list[str], list[str], int] = [names[0] for names in wanted], [], 0
    for number, line in enumerate(lines[:HEADER_LINES]):
        for separator in SEPARATORS:
            header = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
            found = [[i for i, cell in enumerate(header) if _key(cell) in key] for key in keys]
            missing = [names[0] for names, places in zip(wanted, found, strict=True) if not places]
            if not missing and (separator != " " or not set(line) & set(",;\t|")):
                for names, places in zip(wanted, found, strict=True):
                    if len(places) > 1:
                        raise LgocError(f"{path}, row {number + 1}: the column {names[0]!r} appears twice")
                return number, separator, header, [places[0] for places in found]
            if missing and (len(missing), -len(header)) < (len(closest[0]), -len(closest[1])):
                closest = missing, header, number
    missing, header, number = closest
    raise LgocError(
        f"{path}, row {number + 1}: missing column {', '.join(map(repr, missing))}; the header has "
        f"{', '.join(map(repr, header[:30])) or 'nothing'}. Name the columns under plant.log.columns"
    )


def _localised(path: Path, cells: list[list[str]], numbers: list[int], names: list[str]) -> np.ndarray:
    """Numbers with decimal commas, digit groups or empty cells. The whole file must agree on its decimal mark."""
    cells = [[re.sub(r"[\s'’]", "", cell).replace("−", "-") for cell in row] for row in cells]
    flat = [cell for row in cells for cell in row]
    proven = [mark for mark in ",." if any(mark in cell and not GROUPED[mark].fullmatch(cell) for cell in flat)]
    decimal = proven[0] if proven else "."
    grouping = "." if decimal == "," else ","

    def parse(cell: str, number: int, name: str) -> float:
        if cell.lower() in MISSING:
            return math.nan
        where = f"{path}, row {number}, column {name!r}: {cell[:40]!r}"
        if grouping in cell and not (proven and GROUPED[grouping].fullmatch(cell)):
            raise LgocError(f"{where} leaves it unclear whether the comma or the point is the decimal mark")
        try:
            return float({"true": "1", "false": "0"}.get(cell.lower(), cell).replace(grouping, "").replace(",", "."))
        except ValueError:
            raise LgocError(f"{where} is not a number") from None

    return np.array(
        [list(map(parse, row, [number] * len(row), names)) for row, number in zip(cells, numbers, strict=True)]
    )


def write_table(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a CSV file atomically. Text that a spreadsheet would run as a formula gets a leading quote."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for row in (header, *rows):
        writer.writerow([f"'{v}" if isinstance(v, str) and re.match(r"\s*[=+@-](?![\d.e-]+$)", v) else v for v in row])
    write_atomically(path, buffer.getvalue().encode())


def write_records(path: Path, records: Sequence[Mapping[str, Any]], first: Sequence[str] = ()) -> None:
    header = list(dict.fromkeys([*first, *(name for record in records for name in record)]))
    write_table(path, header, ([record.get(name, "") for name in header] for record in records))
