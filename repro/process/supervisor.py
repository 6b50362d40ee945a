"""A ``Child``'s first process. It imports what all its workers need, and then forks them."""

import importlib
import json
import os
import sys

from repro.process.child import BOOTSTRAP

if __name__ == "__main__":
    _, control, path, *preload = sys.argv
    sys.path[:] = json.loads(path) or sys.path
    try:
        for module in preload:
            importlib.import_module(module)
    except Exception:
        # A half-imported torch fails differently the second time, and a job must see the true error.
        os.execv(sys.executable, [sys.executable, "-u", BOOTSTRAP, "-m", __spec__.name, control, path])

    from repro.process.worker import supervise

    supervise(int(control))
