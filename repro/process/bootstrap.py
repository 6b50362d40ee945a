"""A child's first code, run as a script by a Python that need not have repro installed.

It loads this copy of the package by itself. Putting the package's parent on the path would also
bring our torch into an environment that was asked for because it has another.
"""

import importlib.util
import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    _, control, path, *preload = sys.argv
    here = Path(__file__).resolve().parent
    sys.path[:] = json.loads(path) or [p for p in sys.path if Path(p).resolve() != here]
    spec = importlib.util.spec_from_file_location("repro", here.parent / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["repro"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["repro"])

    try:
        for module in preload:
            importlib.import_module(module)
    except Exception:
        # A half-imported torch fails differently the second time, and a job must see the true error.
        os.execv(sys.executable, [sys.executable, "-u", __file__, control, path])

    from repro.process.worker import supervise

    supervise(int(control))
