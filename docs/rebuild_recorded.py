"""Rebuild recorded-h100.html and wrong-outputs.png from a GPU's results.

Usage: python docs/rebuild_recorded.py FOLDER [REMARK]

FOLDER holds what `repro run --out` wrote. The REMARK tells the page's readers what was left out.
"""

import base64
import sys
from pathlib import Path

import nbformat

from repro import records
from repro.batch import report, report_page
from repro.batch.jobs import NOTEBOOK, RECORD, Job
from repro.cases import catalogue
from repro.records import Verdict

DOCS = Path(__file__).parent
NOTE = "This is a recorded run of the notebooks. It says nothing about your machine: `repro check` does."


def error_map(folder: Path) -> bytes | None:
    """Notebook 01's picture, from a job in which cuDNN got the default call wrong."""
    default = catalogue.cudnn_conv3d().trigger
    for path in sorted(folder.rglob(f"01_cudnn_conv3d-*/{RECORD}")):
        results = records.load(Job, path).results
        if any(each.verdict is Verdict.AFFECTED and each.case.trigger == default for each in results):
            for cell in nbformat.read(path.with_name(NOTEBOOK), 4).cells:
                for output in cell.get("outputs", ()):
                    if "image/png" in output.get("data", ()):
                        return base64.b64decode(output.data["image/png"])
    return None


def main(folder: Path, *remarks: str) -> None:
    note = " ".join([NOTE, *remarks])
    merged = report.gather([folder], page_folder=None)
    if merged.problems:
        sys.exit("\n".join(["Run these again, or delete their folders:", *(p.text for p in merged.problems)]))
    print(records.write_atomically(DOCS / "recorded-h100.html", report_page.render(merged, note=note)))
    if picture := error_map(folder):
        print(records.write_atomically(DOCS / "wrong-outputs.png", picture))
    else:
        print("wrong-outputs.png is unchanged: no job of notebook 01 was affected")


if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    main(Path(sys.argv[1]), *sys.argv[2:])
