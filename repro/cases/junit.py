"""A checkup as JUnit XML, which CI services display as tests.

It is valid by junit-10.xsd of Jenkins' xUnit plugin, and by Windy Road's stricter JUnit.xsd for Ant.
"""

from __future__ import annotations

import itertools
import re
from datetime import datetime, timezone
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from repro.cases.checkup import Checkup, Report
from repro.records import Verdict

# Characters that XML cannot hold, such as the colour codes in a script's output.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def render(checkup: Checkup) -> str:
    """One suite for each device and environment, with one test for each case and each fault of the stack."""
    root = Element("testsuites")  # Ant's schema allows it no attributes
    for number, report in enumerate(checkup.reports):
        root.append(_suite(report, number, checkup.place(report), checkup.host or "localhost"))
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + _FORBIDDEN.sub("?", tostring(root, "unicode")) + "\n"


def _timestamp(report: Report) -> str:
    """Of the first result, in UTC. Ant's schema takes no time zone."""
    times = [datetime.fromisoformat(result.created) for result in report.results]
    return f"{min(times, default=datetime.now()).astimezone(timezone.utc):%Y-%m-%dT%H:%M:%S}"


def _suite(report: Report, number: int, place: str, host: str) -> Element:
    suite = Element("testsuite", name=f"{host} {place}", package="repro", id=str(number), hostname=host)
    suite.attrib |= {"timestamp": _timestamp(report), "time": f"{sum(report.seconds):.3f}"}
    properties = SubElement(suite, "properties")
    for name, value in report.stack.rows():
        SubElement(properties, "property", name=name, value=value)

    def add_test(name: str, seconds: float = 0) -> Element:
        classname = f"repro.{host}.{place}"
        return SubElement(suite, "testcase", classname=classname, name=name, time=f"{seconds:.3f}")

    def fail(test: Element, kind: str, message: str, *details: str | None) -> None:
        text = "\n".join(filter(None, [message, *details]))
        SubElement(test, "failure", type=kind, message=message).text = text

    for finding in report.findings:
        fix = finding.fix and f"fix: {finding.fix}"
        if finding.severity == "fault":
            fail(add_test(f"stack: {finding.code}"), "fault", finding.message, fix)
        else:
            value = f"{finding.message} {fix or ''}".strip()
            SubElement(properties, "property", name=finding.code, value=value)
    passed = []  # Ant's schema gives a test no output of its own
    for result, seconds in itertools.zip_longest(report.results, report.seconds):
        case, test = result.case, add_test(result.case.name, seconds or 0)
        if result.verdict is Verdict.AFFECTED:
            fix = case.advice and f"fix: {case.advice}"
            fail(test, "affected", result.reason, case.title, case.source, fix)
        elif result.verdict is Verdict.NOT_RUN:
            SubElement(test, "skipped", message=result.reason).text = result.reason
        else:
            passed.append(f"{case.name}: {result.reason}")
    SubElement(suite, "system-out").text = "\n".join(passed)
    SubElement(suite, "system-err")
    counted = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for name, tag in counted.items():
        suite.set(name, str(len(suite.findall(f".//{tag}"))))
    return suite
