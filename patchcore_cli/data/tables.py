"""CSV, to and from spreadsheets."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product, zip_longest
from pathlib import Path

from patchcore_cli.errors import PatchcoreError, first_line
from patchcore_cli.files import open_regular

MAX_BYTES = 100_000_000
MAX_TITLE_LINES = 20
FORMULA = r"'*\s*[=+\-@\t\r]"


def csv_line(cells: Iterable[object]) -> str:
    """One row. Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    line = io.StringIO()
    guarded = (
        f"'{cell}" if isinstance(cell, str) and re.match(FORMULA, cell) else cell for cell in cells
    )
    # All text is quoted, so that a spreadsheet that splits on semicolons cannot start a cell in it.
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="").writerow(guarded)
    return line.getvalue()


def checksum_cell(digest: str) -> str:
    """With a letter in front, or a spreadsheet would round some as numbers."""
    return f"x{digest}"


def read_table(path: Path, columns: Sequence[str | tuple[str, ...]]) -> dict[int, dict[str, str]]:
    """The rows below the header that names `columns`, by their numbers in a spreadsheet.

    A tuple in `columns` lists alternatives. The delimiter is a comma, a semicolon or a tab.
    """
    required = [(column,) if isinstance(column, str) else column for column in columns]
    try:
        with open_regular(path) as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise PatchcoreError(f"{path} is larger than a table may be (100 MB)")
        lines = io.StringIO(data.decode("utf-8-sig"), newline=None).readlines()
        for (start, line), delimiter in product(enumerate(lines[:MAX_TITLE_LINES]), ",;\t"):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
            if all(set(names) & set(header) for names in required):
                if repeated := [
                    name for name, count in Counter(header).items() if name and count > 1
                ]:
                    raise PatchcoreError(f"{path} has two columns named {repeated[0]}; keep one")
                rows = csv.reader(
                    lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True
                )
                return {
                    number: _named(row, header, f"{path}, row {number}")
                    for number, row in enumerate(rows, start + 2)
                    if "".join(row).strip()
                }
    except UnicodeDecodeError:
        raise PatchcoreError(f'{path} is not UTF-8; save it as "CSV UTF-8"') from None
    except (OSError, csv.Error) as error:
        raise PatchcoreError(f"cannot read {path}: {first_line(error)}") from error
    expected = ", ".join(map(" or ".join, required))
    raise PatchcoreError(f"{path} needs a header row with the columns {expected}")


def _named(row: list[str], header: list[str], place: str) -> dict[str, str]:
    if "".join(row[len(header) :]).strip():
        raise PatchcoreError(f"{place}: has more cells than the header; quote its text")
    return dict(zip_longest(header, (_unguard(cell.strip()) for cell in row), fillvalue=""))


def _unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and re.match(FORMULA, cell[1:]) else cell
