"""Prints the peak memory of one step of whole models: ``python -m tools.peaks [NAME ...]``.

On a GPU it measures. Under ``repro forecast --gpu H100 --show-output -m tools.peaks`` it prints the forecast.
"""

from __future__ import annotations

import gc
import sys

import torch

from tools.audit_models import STEPS


def main(names: list[str]) -> None:
    for name in names or STEPS:
        with torch.device("cuda"):
            step = STEPS[name]()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        step()
        print(f"{name}: {torch.cuda.max_memory_allocated() / 2**20:,.0f} MiB", flush=True)
        torch.backends.cudnn.benchmark = False
        del step


if __name__ == "__main__":
    main(sys.argv[1:])
