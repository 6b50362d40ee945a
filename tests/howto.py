"""Follows a page of the manual as a reader would."""

import re
import subprocess
import sys

from tests.commands import ROOT, environment


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def follow(page, folder):
    """Saves a page's Python files and runs its shell blocks. Gives each block's finished process."""
    for language, text in blocks(page):
        if language == "python":
            (folder / text.split()[1]).write_text(text)
    prelude = f'python() {{ "{sys.executable}" "$@"; }}; repro() {{ python -m repro "$@"; }}\n'
    options = {"cwd": folder, "env": environment(), "capture_output": True, "text": True}
    scripts = [text for language, text in blocks(page) if language == "sh"]
    return [subprocess.run(["sh", "-c", prelude + text], **options) for text in scripts]
