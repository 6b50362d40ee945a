"""One case under each cuDNN at hand, and what a downgrade does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from repro.articles import faults, page
from repro.articles.lab import Lab
from repro.records import Case, Result
from repro.system.loaded import release
from repro.versions import cache
from repro.versions.environments import torch_cuda
from repro.versions.library import Library

OLDER = "9.14"  # has the conv3d fault, and is older than the cuDNN of torch 2.10 and later


def libraries(wanted: Sequence[str], download: bool) -> list[Library]:
    """Those versions or folders; with none, all at hand."""
    cuda = torch_cuda()
    if download and not wanted:
        cache.resolve("cudnn", OLDER, download=True, cuda=cuda or 13)
    found = [cache.resolve("cudnn", each, download=download, cuda=cuda or 13) for each in wanted]
    found = sorted(found or cache.available("cudnn", cuda), key=lambda library: release(library.version))
    page.table(("library", "built for CUDA", "from"), [(each, each.cuda, each.folder) for each in found])
    if len(found) < 2:
        page.say(
            f"cuDNN versions at hand: {len(found)}. download=True fetches {OLDER}, or those in `versions`.",
            "muted",
        )
    return found


def across(lab: Lab, case: Case, found: Sequence[Library]) -> list[Result]:
    if lab.lacks_gpu("the convolution") or not found:
        return [lab.run(case)]
    results = {}
    lab.child.renew()  # which frees the GPU
    for library in found:
        with Lab(lab.device, variables=library.environment(skip_check=True)) as other:
            if library.matches(other.stack.cudnn):
                results[str(library)] = other.run(case, repeats=5)
            else:
                page.say(
                    f"{library} was asked for, but torch ran {other.stack.cudnn or other.stack.torch_error}.",
                    "muted",
                )
    figures = faults.tabulate({name: result.trigger for name, result in results.items() if result.trigger})
    return [
        replace(
            result,
            measurements=tuple(
                replace(m, label="torch") for m in figures if m.label.removesuffix(" (wrong)") == name
            ),
        )
        for name, result in results.items()
    ]


def downgraded(lab: Lab, found: Sequence[Library]) -> Library | None:
    """The newest at hand that is older than torch was built with."""
    built = lab.stack.cudnn_compiled
    older = [each for each in found if built and release(each.version)[:2] < release(built)[:2]]
    if not built:
        page.say("Not run: this torch was built without cuDNN.", "muted")
    elif not older:
        page.say(f"Not run: no cuDNN older than {built} is at hand. download=True fetches {OLDER}.", "muted")
    return older[-1] if older else None
