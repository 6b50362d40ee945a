"""A child's first code, run as a script by a Python that need not have repro installed.

It loads this copy of the package by itself. Putting the package's parent on the path would also
bring our torch into an environment that was asked for because it has another.
"""

import importlib.util
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    sys.path[:] = json.loads(sys.argv[2]) or [p for p in sys.path if Path(p).resolve() != here]
    spec = importlib.util.spec_from_file_location("repro", here.parent / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["repro"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["repro"])

    from repro.cases.worker import serve

    serve(int(sys.argv[1]))
