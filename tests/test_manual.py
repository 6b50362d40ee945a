"""The manual's links lead somewhere, and its command lines are ones that ``repro`` takes."""

import re
import shlex

import pytest
import typer

from repro.cli.main import app
from tests.commands import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_file_and_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_line_names_a_command_and_its_options(page):
    for line in re.findall(
        r"^(?:\$ |\w+=\w+ )?repro ([a-z].*)", "".join(page.read_text().split("```")[1::2]), re.M
    ):
        command, words = typer.main.get_command(app), shlex.split(line.partition("&&")[0], comments=True)
        while hasattr(command, "commands") and words and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        options = {name: each for each in command.params for name in (*each.opts, *each.secondary_opts)}
        if command.context_settings.get("allow_interspersed_args") is False:  # the rest is the job's
            own = 0
            while own < len(words) and words[own].startswith("--"):
                own += 1 if options[words[own]].is_flag else 2
            words = words[:own]
        assert {word for word in words if word.startswith("--")} <= set(options), line
