"""One case under each cuDNN on this machine, and what a downgrade does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from repro.articles import page, ways
from repro.articles.lab import Lab
from repro.records import Case, Result
from repro.system.loaded import release
from repro.versions import cache
from repro.versions.environments import torch_cuda
from repro.versions.library import Library

OLDER = "9.14"  # has the conv3d fault, and is older than the cuDNN of torch 2.10 and later


def libraries(wanted: Sequence[str], download: bool) -> list[Library]:
    """Find and show the wanted versions or folders. With none, all that are on this machine."""
    cuda = torch_cuda()
    if download and not wanted:
        cache.resolve("cudnn", OLDER, download=True, cuda=cuda or 13)
    found = [cache.resolve("cudnn", each, download=download, cuda=cuda or 13) for each in wanted]
    found = sorted(found or cache.available("cudnn", cuda), key=lambda library: release(library.version))
    page.table(("library", "built for CUDA", "from"), [(each, each.cuda, each.folder) for each in found])
    if len(found) < 2:
        count = "Only one cuDNN was" if found else "No cuDNN was"
        remedy = f"`download=True` fetches {OLDER}, or those in `versions`."
        page.say(f"{count} found, so there are no versions to compare. {remedy}", "muted")
    return found


def across(lab: Lab, case: Case, found: Sequence[Library]) -> list[Result]:
    """Run the case under each cuDNN, and show the outcomes side by side."""
    if lab.lacks_gpu("the convolution") or not found:
        return [lab.run(case)]
    results = {}
    lab.child.renew()  # frees the GPU's memory
    for library in found:
        with Lab(lab.device, variables=library.environment(skip_check=True)) as other:
            if library.matches(other.stack.cudnn):
                results[str(library)] = other.run(case, repeats=5)
            else:
                loaded = other.stack.cudnn or other.stack.torch_error
                page.say(f"{library} was asked for, but torch ran {loaded}.", "muted")
    trials = {name: result.trigger for name, result in results.items() if result.trigger}
    ways.tabulate(trials)
    for name, trial in trials.items():
        results[name] = replace(results[name], measurements=ways.measurements_of(trial, "torch"))
    return list(results.values()) or [lab.run(case)]


def downgraded(lab: Lab, found: Sequence[Library]) -> Library | None:
    """The newest of these that is older than the cuDNN that torch was built with."""
    built = lab.stack.cudnn_compiled
    older = [each for each in found if built and release(each.version)[:2] < release(built)[:2]]
    if not built:
        page.not_run("this torch was built without cuDNN")
    elif not older:
        page.not_run(f"no cuDNN older than {built} was found. `download=True` fetches {OLDER}")
    return older[-1] if older else None
