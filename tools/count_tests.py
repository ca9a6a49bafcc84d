"""Prints how many test cases passed and how many failed, from the test.xml files under a folder."""

import sys
from pathlib import Path
from xml.etree import ElementTree


def count(folder: Path) -> tuple[int, int]:
    passed = failed = 0
    for report in folder.glob("**/test.xml"):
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
