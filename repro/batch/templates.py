"""Filling in the templates of the two reports. Text is always escaped."""

from __future__ import annotations

from pathlib import Path

import jinja2

from repro.batch import advice
from repro.cases.subjects import backend_note
from repro.display import counted, with_code


def render(template: str, **values: object) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.globals.update(advice=advice, backend_note=backend_note, counted=counted, with_code=with_code)
    page = templates.get_template(template).render(values)
    return page.encode(errors="replace").decode()  # a file's name may hold bytes that are not UTF-8
