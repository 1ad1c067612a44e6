"""Runs in a kernel on a host: keeps a copy of the notebook's modules, and imports from it.

This file is sent with each job, so it needs nothing of the Pallas Lab over there, which may be
older. As a script it is the kernel; an engine calls `install`. Before each cell it asks
`file_service` what has changed.
"""

import base64
import importlib.machinery
import json
import linecache
import os
import socket
import sys
from pathlib import Path
from types import CodeType
from typing import Any

from IPython.core.error import InputRejected


def _warn(text: str) -> None:
    print(f"Pallas Lab: {text}", file=sys.stderr, flush=True)


class Mirror:
    """The copy is in `folder`, but its code goes by the file names under the notebook's `root`."""

    def __init__(self, job_directory: Path) -> None:
        self.socket = job_directory / "files"
        self.folder = job_directory / "modules"
        self.partial = job_directory / "partial"
        self.root = ""
        self.state: str | None = None
        self.problems: list[str] = []
        self.interrupted = False
        self.folder.mkdir(exist_ok=True)

    def before_cell(self, *_: object) -> None:
        self.interrupted = False
        try:
            self.update()
        except KeyboardInterrupt:
            self.interrupted = True
        except (OSError, ValueError) as error:
            _warn(f"The notebook's modules were not sent, so this may run old code: {error}")

    def visit(self, cell: Any) -> Any:
        """IPython goes on after a hook is interrupted. Only an AST transformer can stop a cell."""
        if self.interrupted:
            self.interrupted = False
            raise InputRejected("Interrupted while the notebook's modules were being sent.")
        return cell

    def update(self) -> None:
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(str(self.socket))
            link.sendall(json.dumps({"want": "modules", "state": self.state}).encode() + b"\n")
            with link.makefile("rb") as lines:
                reply = json.loads(lines.readline())  # Nothing is written until all has come.
        if "error" in reply:
            raise OSError(reply["error"])
        if reply["state"] != self.state:
            self.root, self.state = reply["root"], None
            self._apply(reply["names"], reply["changed"])
            self.state = reply["state"]
        for problem in reply["problems"]:
            if problem not in self.problems:
                _warn(problem)
        self.problems = reply["problems"]

    def _apply(self, names: list[str], changed: dict[str, str]) -> None:
        wanted = {self.folder / name for name in names}
        for path in sorted(self.folder.rglob("*"), reverse=True):
            if path.is_dir():
                if not any(path.iterdir()):
                    path.rmdir()  # It would import as an empty package.
            elif path not in wanted:
                path.unlink()
        for name, encoded in changed.items():
            path, source = self.folder / name, base64.b64decode(encoded)
            if path.exists() and path.read_bytes() == source:
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            self.partial.write_bytes(source)
            self.partial.replace(path)
            if self.local_name(path) in linecache.cache:
                self.remember_lines(path)
        importlib.invalidate_caches()

    def local_name(self, path: Path) -> str:
        return os.path.join(self.root, path.relative_to(self.folder))

    def remember_lines(self, path: Path) -> None:
        """With no time of change, `linecache` never looks for the local name on this machine."""
        linecache.checkcache(str(path))
        lines, name = linecache.getlines(str(path)), self.local_name(path)
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)

    def finder(self, entry: str) -> importlib.machinery.FileFinder:
        if not Path(entry).is_relative_to(self.folder):
            raise ImportError(entry)
        mirror = self

        class Loader(importlib.machinery.SourceFileLoader):
            def get_code(self, fullname: str) -> CodeType:
                return mirror.code_of(Path(self.path))

        return importlib.machinery.FileFinder(entry, (Loader, [".py"]))

    def code_of(self, path: Path) -> CodeType:
        """Never from cached bytecode, which misses a second edit within one second."""
        source, name = path.read_bytes(), path.relative_to(self.folder)
        if name.is_file() and name.read_bytes() != source:
            _warn(f"This host has a different {name}. The one beside the notebook is imported.")
        self.remember_lines(path)
        return compile(source, self.local_name(path), "exec", dont_inherit=True)


def install(shell: Any) -> None:
    mirror = Mirror(Path(os.environ["PALLAS_LAB_JOB"]))
    sys.path_hooks.insert(0, mirror.finder)
    # Where IPython puts a notebook's folder: after the standard library, before all else.
    standard = os.path.dirname(os.__file__)
    last = max((n for n, entry in enumerate(sys.path) if _is_standard(entry, standard)), default=-1)
    sys.path.insert(last + 1, str(mirror.folder))
    shell.events.callbacks["pre_run_cell"].insert(0, mirror.before_cell)  # Before %autoreload.
    shell.ast_transformers.append(mirror)
    if apply := getattr(shell.kernel, "do_apply", None):  # An engine's `view.apply` is no cell.

        def update_and_apply(*arguments: object) -> object:
            mirror.update()
            return apply(*arguments)

        shell.kernel.do_apply = update_and_apply


def _is_standard(entry: str, standard: str) -> bool:
    return entry == standard or os.path.basename(entry) == "lib-dynload"


def _run_kernel() -> None:
    from ipykernel.kernelapp import IPKernelApp

    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    is_encrypted = "curve_secretkey" in json.loads(Path(sys.argv[-1]).read_text())
    if is_encrypted and not hasattr(IPKernelApp, "curve_secretkey"):
        sys.exit("Jupyter encrypts its kernels' traffic. Upgrade ipykernel on the host for that.")
    app = IPKernelApp.instance()
    app.initialize()
    if os.environ["PALLAS_LAB_SEND_MODULES"]:
        install(app.shell)
    app.start()


if __name__ == "__main__":
    _run_kernel()
