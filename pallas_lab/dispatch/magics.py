"""`%%pallas_simulate` and `%%pallas_compile`, for the kernel calls of a cell."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from IPython.core import magic_arguments
from IPython.core.error import UsageError
from IPython.display import display

from pallas_lab.checks.verdict import KINDS
from pallas_lab.compiler.service import compile_traced
from pallas_lab.dispatch.interception import default_topology, simulating, watching
from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.tracing.tracer import Traced
from pallas_lab.text import plural

_MOST_SHOWN = 4


def _arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    function = magic_arguments.argument("topology", nargs="?", help="Such as v5e:2x2.")(function)
    function = magic_arguments.argument(
        "-o", "--output", help="A variable for the list of results."
    )(function)
    return magic_arguments.magic_arguments()(function)


def _show(shell: Any, results: list[Any], variable: str | None) -> None:
    if variable:
        shell.user_ns[variable] = results
    if not results:
        print("This cell made no Pallas call, so no kernel was checked.")
    for result in sorted(results, key=lambda result: result.ok)[:_MOST_SHOWN]:
        display(result)
    if len(results) > _MOST_SHOWN:
        print(
            f"{plural(len(results) - _MOST_SHOWN, 'more call')} not shown; -o NAME keeps them all."
        )


def _run_cell(shell: Any, cell: str) -> None:
    """The magic's own line is kept as a blank one, so that line numbers match the cell's."""
    source = shell.transform_cell(cell)
    source = "\n" * (1 + len(cell) - len(cell.lstrip("\n"))) + source.lstrip("\n")
    name = shell.compile.cache(source, shell.execution_count - 1, raw_code=source)
    exec(shell.compile(source, name, "exec"), shell.user_global_ns, shell.user_ns)


def register(shell: Any) -> None:
    def parse(magic: Any, line: str) -> tuple[Any, str | None]:
        given = magic_arguments.parse_argstring(magic, line)
        try:
            return default_topology(given.topology), given.output
        except PallasLabError as error:
            raise UsageError(str(error)) from None

    @_arguments
    def pallas_simulate(line: str, cell: str) -> None:
        """Runs the cell with its Pallas calls simulated, and shows the debugger for each."""
        topology, variable = parse(pallas_simulate, line)
        runs: list[Any] = []
        try:
            with simulating(topology, allow=KINDS) as runs:
                _run_cell(shell, cell)
        finally:
            _show(shell, runs, variable)

    @_arguments
    def pallas_compile(line: str, cell: str) -> None:
        """Runs the cell with its Pallas calls simulated, and shows a compile report for each."""
        topology, variable = parse(pallas_compile, line)
        calls: dict[int, Traced] = {}

        def note(call: Traced) -> None:
            shapes = tuple(jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in call.args)
            calls.setdefault(id(call.derived), dataclasses.replace(call, args=shapes))

        try:
            with watching(topology, note, KINDS, {}):
                _run_cell(shell, cell)
        finally:
            _show(shell, list(map(compile_traced, calls.values())), variable)

    for magic in (pallas_simulate, pallas_compile):
        shell.register_magic_function(magic, "cell")
