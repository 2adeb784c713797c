"""Results as JSON Lines, CSV and JUnit XML."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from patchcore_cli.data.tables import csv_line
from patchcore_cli.detector import Result
from patchcore_cli.images.video import address
from patchcore_cli.text import printable

Record = Mapping[str, Any]

OPTIONAL = ("error", "defect_type", "confidence", "reason", "group", "frame", "time")


def as_record(result: Result) -> dict[str, Any]:
    return {
        key: value
        for key, value in asdict(result).items()
        if value is not None or key not in OPTIONAL
    }


def json_line(record: Record) -> str:
    return json.dumps(record, allow_nan=False)


def csv_row(record: Record, columns: Sequence[str]) -> str:
    cells = (record.get(column) for column in columns)
    return csv_line(json.dumps(cell) if isinstance(cell, list | tuple) else cell for cell in cells)


def junit(records: Sequence[Record]) -> str:
    """One test case an image: an anomaly is a failure, and an unusable image an error."""
    verdicts = [record["verdict"] for record in records]
    counts = {
        "tests": len(records),
        "failures": verdicts.count("anomaly"),
        "errors": verdicts.count("error"),
    }
    totals = {name: str(count) for name, count in counts.items()}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name="patchcore", skipped="0")
    for record in records:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            classname="patchcore",
            name=printable(address(record["path"], record.get("frame"))),
        )
        if record["verdict"] == "anomaly":
            message = "{reason}: score {score:.4g} is above the threshold {threshold:.4g}".format(
                **record
            )
            ElementTree.SubElement(
                case, "failure", message=message, type="anomaly"
            ).text = json_line(record)
        elif record["warnings"]:
            ElementTree.SubElement(case, "system-err").text = ", ".join(record["warnings"])
        elif record["verdict"] == "error":
            ElementTree.SubElement(case, "error", message=printable(record["error"]), type="error")
    ElementTree.indent(root)
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "us-ascii").decode()
    )
