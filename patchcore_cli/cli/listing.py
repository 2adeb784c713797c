"""Printing one record an image, as each arrives."""

import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from patchcore_cli.cli import terminal
from patchcore_cli.data.tables import csv_line
from patchcore_cli.detector import Detector, Inspection, Result
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.images.video import address
from patchcore_cli.progress import track
from patchcore_cli.render import records
from patchcore_cli.render.records import Record
from patchcore_cli.text import near, printable

RESULT_COLUMNS = ("path", "verdict", "score", "threshold", "model", "regions", "error")
EXPLAINED = ("nearest", "similar")


def resolve(style: str | None) -> str:
    return style or ("table" if sys.stdout.isatty() else "jsonl")


def print_records(rows: Iterable[Record], columns: Sequence[str], style: str | None) -> None:
    style = resolve(style)
    if style == "table":
        terminal.table([[row.get(column) for column in columns] for row in rows], columns)
    elif style == "junit":
        terminal.emit(records.junit(list(rows)))
    elif style == "csv":
        terminal.emit(csv_line(columns))
        for row in rows:
            line = records.csv_row(row, columns)
            terminal.emit(printable(line) if sys.stdout.isatty() else line)
    else:
        for row in rows:
            terminal.emit(records.json_line(row))


def print_inspections(
    detector: Detector,
    images: Iterable[str | Path],
    count: int | None,
    more: Callable[[Inspection], dict[str, object]],
    more_columns: Sequence[str],
    style: str | None,
) -> bool:
    """Returns whether any was an anomaly. After the last, raises if any was an error."""
    counts = {"ok": 0, "anomaly": 0, "error": 0}
    drawn = [column for column in more_columns if column not in EXPLAINED]
    named = ["defect_type", "confidence"] if detector.model.labels else []
    grouped = ["group"] if detector.model.group_names else []
    extra = dict.fromkeys([*drawn, *named, *more_columns, "reason", *grouped])

    def counted() -> Iterable[Record]:
        # On a terminal the verdicts themselves show the progress.
        with terminal.reporting((count or 0) > 1 and not sys.stdout.isatty()) as progress:
            results = detector.inspect_many(images, more)
            for result, added in track(results, count or 0, "Scoring", progress):
                counts[result.verdict] += 1
                yield records.as_record(result) | (added or {})

    print_results(counted(), list(extra), style)
    if resolve(style) == "table" and sum(counts.values()) > 1:
        terminal.say(", ".join(f"{count:,} {verdict}" for verdict, count in counts.items()))
    _check_counts(counts["error"], sum(counts.values()))
    return counts["anomaly"] > 0


def print_results(rows: Iterable[Record], more_columns: Sequence[str], style: str | None) -> None:
    if resolve(style) != "table":
        print_records(rows, (*RESULT_COLUMNS, *more_columns, "warnings", "frame", "time"), style)
        return
    terminal.emit(terminal.coloured(f"{'verdict':8}{'score':>8}{'threshold':>11}  path", "bold"))
    for row in rows:
        _print_result(row)


def check_none_failed(results: Sequence[Result]) -> None:
    _check_counts(sum(result.verdict == "error" for result in results), len(results))


def _check_counts(failed: int, total: int) -> None:
    if failed:
        raise PatchcoreError(f"{failed:,} of {total:,} images could not be judged")


def _print_result(row: Record) -> None:
    verdict = terminal.coloured(f"{row['verdict']:8}", terminal.COLOURS[row["verdict"]])
    score, threshold = (terminal.cell_text(row[key]) for key in ("score", "threshold"))
    notes = [
        address(row["path"], row.get("frame")),
        row.get("error"),
        row.get("group") and f"group {row['group']}",
    ]
    if regions := row["regions"]:
        more = f" and {len(regions) - 1} more" if len(regions) > 1 else ""
        notes.append(f"{row['reason']} at {list(regions[0]['box'])}{more}")
    if "defect_type" in row:
        notes.append(f"{row['defect_type']} ({row['confidence']:.0%})")
    if row["warnings"]:
        notes.append(f"warning: {', '.join(row['warnings'])}")
    notes += [f"-> {row[key]}" for key in ("heatmap", "explanation", "moved_to") if key in row]
    terminal.emit(
        f"{verdict}{score:>8}{threshold:>11}  {printable('  '.join(filter(None, notes)))}"
    )
    details = [
        f"{list(r['box'])} is nearest {near(n['image'])} at {n['at']}"
        for r, n in zip(regions, row.get("nearest", ()), strict=False)
    ]
    details += [f"as a whole like {near(image)}" for image in row.get("similar", ())]
    for detail in details:
        terminal.emit(f"{'':29}{printable(detail)}")
