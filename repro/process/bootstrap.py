"""``python bootstrap.py -m MODULE ARGS``: as ``python -m``, with this copy of the package as ``repro``.

A user's own repro.py cannot hide it, and the Python need not have it installed. Putting the package's parent
on the path would also bring our torch into an environment that was asked for because it has another.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("repro", here.parent / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["repro"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["repro"])
    del sys.argv[: sys.argv.index("-m") + 1]  # submitit puts -u before it
    runpy.run_module(sys.argv[0], run_name="__main__")
