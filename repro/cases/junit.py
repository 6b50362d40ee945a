"""A checkup as JUnit XML, which CI services display as tests."""

from __future__ import annotations

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from repro.cases.checkup import Checkup, Report
from repro.records import Verdict

# Characters that XML cannot hold, such as the colour codes in a script's output.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def render(checkup: Checkup) -> str:
    """One suite for each device and environment, with one test for each case and each fault of the stack."""
    root = Element("testsuites", name="repro check")
    root.extend(_suite(report, checkup.place(report), checkup.host) for report in checkup.reports)
    for element in (root, *root):
        for name, tag in {"tests": "testcase", "failures": "failure", "skipped": "skipped"}.items():
            element.set(name, str(len(element.findall(f".//{tag}"))))
        element.set("errors", "0")
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + _FORBIDDEN.sub("?", tostring(root, "unicode")) + "\n"


def _suite(report: Report, place: str, host: str) -> Element:
    suite = Element("testsuite", name=f"{host} {place}", hostname=host)
    properties = SubElement(suite, "properties")
    for name, value in report.stack.rows():
        SubElement(properties, "property", name=name, value=value)

    def add_test(name: str, outcome: str, message: str, *details: str | None) -> None:
        test = SubElement(suite, "testcase", classname=f"repro.{host}.{place}", name=name)
        text = "\n".join(filter(None, [message, *details]))
        SubElement(test, outcome, {} if outcome == "system-out" else {"message": message}).text = text

    for finding in report.findings:
        fix = finding.fix and f"fix: {finding.fix}"
        if finding.severity == "fault":
            add_test(f"stack: {finding.code}", "failure", finding.message, fix)
        else:
            SubElement(
                properties, "property", name=finding.code, value=f"{finding.message} {fix or ''}".strip()
            )
    for result in report.results:
        case = result.case
        if result.verdict is Verdict.AFFECTED:
            fix = case.advice and f"fix: {case.advice}"
            add_test(case.name, "failure", result.reason, case.title, case.source, fix)
        else:
            add_test(
                case.name, "skipped" if result.verdict is Verdict.NOT_RUN else "system-out", result.reason
            )
    return suite
