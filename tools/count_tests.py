"""Prints how many test cases passed and how many failed, from a Bazel run's build event file."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def reports(events: Path) -> Iterator[Path]:
    for line in events.read_text().splitlines():
        for output in json.loads(line).get("testResult", {}).get("testActionOutput", []):
            if output["name"] == "test.xml":
                yield Path(unquote(urlparse(output["uri"]).path))


def count(events: Path) -> tuple[int, int]:
    passed = failed = 0
    for report in reports(events):
        try:
            cases = list(ElementTree.parse(report).iter("testcase"))
        except ElementTree.ParseError:
            failed += 1  # The test died while it wrote the report.
            continue
        for case in cases:
            outcomes = {child.tag for child in case}
            if outcomes & {"failure", "error"}:
                failed += 1
            elif "skipped" not in outcomes and case.get("status") != "notrun":
                passed += 1
    return passed, failed


if __name__ == "__main__":
    print(*count(Path(sys.argv[1])))
