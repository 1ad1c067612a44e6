"""A multi-host slice in a notebook: `%%px` runs a cell on every host.

The notebook's own kernel stays on this machine, and loads this module as an IPython extension.
"""

import contextlib
import functools
import importlib.util
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import ipykernel

from pallas_lab.errors import PallasLabError
from pallas_lab.launch import link_state, ssh
from pallas_lab.launch.hosts import find_host, hosts_path
from pallas_lab.launch.job import MIRROR
from pallas_lab.launch.link_state import Trouble

if TYPE_CHECKING:
    from pallas_lab.launch.engine_client import CellOutput

_START_DEADLINE_S = 300
_INTERRUPT_DEADLINE_S = 5
_AFTER_ERROR_DEADLINE_S = 5

# These print their answers: `pull` sends bytecode, which only this version of Python can run.
_PYTHON = "print('{}.{}'.format(*__import__('sys').version_info))"

# The address at which SSH reached worker 0. Behind Cloud's NAT, that is its internal one.
_CHOOSE_COORDINATOR = """
import os, socket
address = os.environ["SSH_CONNECTION"].split()[2]
six = ":" in address
with socket.socket(socket.AF_INET6 if six else socket.AF_INET) as probe:
    probe.bind((address, 0))
    print(f"{f'[{address}]' if six else address}:{probe.getsockname()[1]}")
"""

_MIRROR_MODULES = f"""
import os, runpy, IPython
runpy.run_path(os.path.join(os.environ["PALLAS_LAB_JOB"], {MIRROR!r}))["install"](
    IPython.get_ipython()
)
"""

# Cells have different file names on each engine. With those in the program, JAX 0.12.1 hangs in
# collectives.
_JOIN = """
import jax
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.distributed.initialize(
    {address!r}, {count}, {worker},
    coordinator_bind_address={address!r}, cluster_detection_method="deactivate",
)
"""


class _GroupEnded(PallasLabError):
    pass


class _Group:
    """The process that owns the engines, and what it has said.

    Attributes:
      connection: For the client, once the controller runs.
      outage: Says whose links are down, if any are.
      error: Why the engines are gone, once they are.

    Trouble is reported before a cell can see it, so that the cell's own reports come later.
    """

    def __init__(self, name: str, folder: str, report: Callable[[Trouble | None], None]) -> None:
        self.connection: dict[str, Any] | None = None
        self.outage: Trouble | None = None
        self.error: str | None = None
        self.client: Any = None
        self._report, self._is_closed = report, False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "pallas_lab.launch.group", name, str(hosts_path())],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # It must survive a killed kernel, to end the engines.
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for message in map(json.loads, lines):
                if "error" in message:
                    self._end(message["error"])
                elif "client" in message:
                    self.connection = message["client"]
                elif not self.error and not self._is_closed:
                    outage = link_state.outage(*message["down"])
                    self._report(outage)
                    self.outage = outage
        self._end("The process that owns the engines has ended.")

    def _end(self, reason: str) -> None:
        if self.error is None and not self._is_closed:
            self._report(Trouble("lost", reason))
            self.error = reason
            if self.client is not None:
                self.client.abandon(reason)

    def check(self) -> None:
        if self.error:
            raise _GroupEnded(self.error)

    def wait(self, done: Callable[[], bool], deadline: float = float("inf")) -> None:
        while not done():
            self.check()
            if time.monotonic() > deadline:
                raise _GroupEnded("The engines did not all answer in time.")
            time.sleep(0.01)
        self.check()

    def signal(self, name: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{name}\n".encode())

    def close(self) -> None:
        assert self._process.stdin
        self._is_closed = True
        if self.client is not None:
            self.client.close(linger=0)
        self.signal("SIGKILL")
        self._process.stdin.close()
        self._process.wait()
        self._report(None)


class Slice:
    """The engines of one slice. They start in the background, and are joined on first use.

    Args:
      connection_file: That of the notebook's kernel, for the state of the links.
    """

    def __init__(self, name: str, connection_file: str | None = None) -> None:
        self.name = name
        self._connection_file = connection_file
        self._folder = os.getcwd()
        self._group: _Group | None = None
        self._view: Any = None
        self._other_pythons: set[str] = set()

    @property
    def view(self) -> Any:
        """An ipyparallel `DirectView` of every host, in worker order."""
        group = self._joined()
        if self._other_pythons:
            raise PallasLabError(
                f"tpu_slice.view sends bytecode, which Python {min(self._other_pythons)} on the "
                f"hosts cannot run. Use %%px, or run: pallas-lab targets install {self.name}"
            )
        with self._restarting_if_ended():
            group.check()
        return self._view

    def execute(self, code: str) -> None:
        """Runs `code` on every host and shows the output. An error there is raised here."""
        group = self._joined()
        from pallas_lab.launch.engine_client import CellOutput

        with self._restarting_if_ended():
            result = self._view.execute(code, silent=False, block=False)
            cells = [CellOutput(worker, part) for worker, part in enumerate(result.split())]
            try:
                _follow(group, cells)
            except KeyboardInterrupt:
                _interrupt(group, cells)
                raise
            finally:
                for cell in cells:
                    cell.show(last=True)
        result.get()

    def restart(self) -> None:
        """Ends every engine and starts new ones."""
        ssh.refuse_windows()
        self.close()
        self._report(None)
        self._group = _Group(self.name, self._folder, self._report)

    def close(self) -> None:
        """Ends every engine. The next use starts new ones."""
        group, self._group, self._view = self._group, None, None
        if group:
            group.close()

    def __repr__(self) -> str:
        return f"Slice({self.name!r})"

    def _report(self, trouble: Trouble | None) -> None:
        if self._connection_file:
            link_state.record(self._connection_file, trouble)

    @contextlib.contextmanager
    def _restarting_if_ended(self) -> Iterator[None]:
        try:
            yield
        except _GroupEnded as error:
            self.restart()
            raise PallasLabError(
                f"{error}\nAll engines of {self.name} are restarting, so their variables are lost."
            ) from None

    def _joined(self) -> _Group:
        if importlib.util.find_spec("ipyparallel") is None:
            raise PallasLabError("A slice needs ipyparallel here too: pip install ipyparallel")
        if self._group is None:
            self.restart()
        assert self._group
        if self._view is None:
            try:
                self._join(self._group)
            except BaseException:
                self.close()
                raise
        return self._group

    def _join(self, group: _Group) -> None:
        from pallas_lab.launch.engine_client import EngineClient

        group.wait(lambda: group.connection is not None)
        host, deadline = find_host(self.name), time.monotonic() + _START_DEADLINE_S
        count = len(host.ssh)
        group.client = client = EngineClient(group.connection, timeout=120)
        client.check = group.check
        group.wait(lambda: len(client.ids) == count, deadline)

        def printed(codes: list[str]) -> list[str]:
            """Runs the nth code on worker n."""
            results = [client[worker].execute(code) for worker, code in enumerate(codes)]
            for result in results:
                group.wait(functools.partial(result.wait_for_output, 0), deadline)
                result.get()
            return [result.stdout.strip() for result in results]

        def unseen(code: str) -> str:
            return f"exec({code!r}, {{}})"  # It leaves no names among the user's.

        self._other_pythons = set(printed([_PYTHON] * count)) - {"{}.{}".format(*sys.version_info)}
        (address,) = printed([unseen(_CHOOSE_COORDINATOR)])
        printed([_JOIN.format(address=address, count=count, worker=n) for n in range(count)])
        if host.send_modules:
            printed([unseen(_MIRROR_MODULES)] * count)
        view = client[list(range(count))]
        if not self._other_pythons:
            view.use_cloudpickle()
        self._view = view


def _follow(group: _Group, cells: "list[CellOutput]") -> None:
    """Shows output until the cell has ended everywhere, or has failed somewhere and goes on."""
    give_up_at, was_down = float("inf"), False
    while not all(cell.is_done for cell in cells):
        group.check()
        for cell in cells:
            cell.show()
        if (outage := group.outage) and not was_down:
            print(outage.message, file=sys.stderr)
        was_down = bool(outage)
        if failed := next((cell for cell in cells if cell.has_failed), None):
            give_up_at = min(give_up_at, time.monotonic() + _AFTER_ERROR_DEADLINE_S)
            if time.monotonic() > give_up_at:
                _abandon_after_error(group, cells, failed)
        time.sleep(0.01)
    group.check()


def _abandon_after_error(group: _Group, cells: "list[CellOutput]", failed: "CellOutput") -> None:
    """The others may be waiting for the failed worker in a collective, which never ends."""
    error = failed.result.exception()
    print("\n".join(error.render_traceback()), file=sys.stderr)
    cause = f"Worker {failed.worker} failed ({error}), so the others were interrupted."
    try:
        _interrupt(group, cells)
    except _GroupEnded as ended:
        raise _GroupEnded(f"{cause} {ended}") from None
    raise PallasLabError(cause)


def _interrupt(group: _Group, cells: "list[CellOutput]") -> None:
    try:
        group.signal("SIGINT")
        deadline = time.monotonic() + _INTERRUPT_DEADLINE_S
        group.wait(lambda: all(cell.is_done for cell in cells), deadline)
    except (_GroupEnded, KeyboardInterrupt):
        raise _GroupEnded(
            "An engine ignored the interrupt, as one does inside an unfinished collective."
        ) from None


def load_ipython_extension(shell: Any) -> None:
    """Defines `tpu_slice`, `%px` and `%%px` for the slice that `$PALLAS_LAB_SLICE` names."""
    tpu_slice = Slice(os.environ["PALLAS_LAB_SLICE"], ipykernel.get_connection_file())

    def px(line: str, cell: str | None = None) -> None:
        """Runs a line or a cell on every host of the slice."""
        if cell is not None and line.strip():
            raise PallasLabError("%%px takes no options here. For more, use tpu_slice.view.")
        tpu_slice.execute(line if cell is None else cell)

    shell.register_magic_function(px, "line_cell")
    shell.push({"tpu_slice": tpu_slice})
    with contextlib.suppress(PallasLabError):  # The first use raises it again, in a cell.
        tpu_slice.restart()
