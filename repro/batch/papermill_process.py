"""The process that runs one notebook through papermill: ``python -m repro.batch.papermill_process JSON``."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import threading
from typing import Any

import papermill
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from papermill.iorw import LocalHandler, papermill_io

from repro.process.child import BOOTSTRAP
from repro.process.command import MARK, kill_marked
from repro.records import write_atomically
from repro.records.files import NO_ROOM


class _AtomicWriter(LocalHandler):
    """papermill saves after every cell, and a kill must not leave that file half written."""

    def write(self, text: str, path: str) -> None:
        write_atomically(path.removeprefix("atomic://"), text)


def _kernel_manager(folder: str) -> type[AsyncKernelManager]:
    class Manager(AsyncKernelManager):
        """Starts this interpreter, on Unix sockets: kernels that start together race for TCP ports."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options, transport="ipc", ip=os.path.join(folder, "kernel"))
            command = [sys.executable, BOOTSTRAP, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
            self._kernel_spec = KernelSpec(argv=command, language="python", display_name="Python 3")

    return Manager


def _end_with_parent() -> None:
    os.read(0, 1)  # the parent never writes, so this returns only when it has died
    kill_marked(os.environ[MARK])
    os._exit(1)


def main(notebook: str, output: str, values: dict[str, Any]) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    papermill_io.register("atomic://", _AtomicWriter())
    with tempfile.TemporaryDirectory() as folder:
        papermill.execute_notebook(
            notebook,
            f"atomic://{output}",
            values,
            kernel_name="python3",
            language="python",
            progress_bar=False,
            start_timeout=300,
            kernel_manager_class=_kernel_manager(folder),
        )


if __name__ == "__main__":
    try:
        main(**json.loads(sys.argv[1]))
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        sys.exit(error.errno)  # which tells the parent that the disk failed, and not the notebook
