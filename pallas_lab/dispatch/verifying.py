"""`lab.verify`: a kernel's outputs against a reference's."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pallas_lab.dispatch.simulation import Options, execute
from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.conversion.converter import plain_value
from pallas_lab.frontend.conversion.to_program import convert
from pallas_lab.frontend.jaxprs import KERNEL_CALLS, equations
from pallas_lab.frontend.tracing.tracer import Traced, no_mesh, trace
from pallas_lab.primitives import mxu
from pallas_lab.program.ir import Block, Var
from pallas_lab.results.verification import Layout, Verification, compare_arrays
from pallas_lab.text import plural
from pallas_lab.topology import Topology


def _layout(block: Block, var: Var) -> Layout:
    """The blocks and shards of an output that comes straight from a kernel or a `shard_map`."""
    for op in block.ops:
        if var not in op.outputs:
            continue
        n = op.outputs.index(var)
        if op.name == "kernel":
            tiling = next(o.tiling for o in op.params["kernel"].operands if o.array is var)
            return Layout(block=tiling.sizes if tiling and not tiling.whole else None)
        if op.name == "shard_map":
            local = op.blocks[0].outputs[n]
            inner = _layout(op.blocks[0], local).block
            return Layout(inner, local.shape, op.params["out_specs"][n], op.params["layout"].axes)
        if op.name == "convert_element_type":
            return _layout(block, op.inputs[0])
    return Layout()


def check_tolerances(rtol: float | None, atol: float | None) -> None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
            raise PallasLabError(f"{name} must be a number of 0 or more, not {value!r}.")


def _with_kernels(
    reference: Callable[..., Any], args: Sequence[Any], topology: Topology
) -> Traced | None:
    try:
        traced = trace(reference, args, topology)
    except Exception:  # NumPy cannot be traced. Any other error is raised again by the plain call.
        return None
    names = (equation.primitive.name for equation in equations(traced.closed_jaxpr.jaxpr))
    return traced if any(name in KERNEL_CALLS for name in names) else None


def _reference_outputs(
    reference: Callable[..., Any], args: Sequence[Any], topology: Topology, options: Options
) -> Any:
    if traced := _with_kernels(reference, args, topology):
        run = execute(traced, options)
        if not run.ok or not run._finished:
            raise PallasLabError(f"The reference is a kernel with errors of its own.\n\n{run!r}")
        return run.outputs
    # A reference in NumPy may well write to its arguments.
    copies = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, args)
    with no_mesh(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        return reference(*copies)


def _expected(given: Any, tree: Any, outputs: Sequence[Var]) -> list[tuple[str, np.ndarray]]:
    """The name and the expected value of each output."""
    theirs = jax.tree.leaves_with_path(given)
    if len(theirs) != len(outputs):
        raise PallasLabError(
            f"The function gives {plural(len(outputs), 'array')}, but the reference gives "
            f"{len(theirs)}."
        )
    expected = []
    ours = jax.tree.leaves_with_path(tree.unflatten(range(len(outputs))))
    for (path, _), (their_path, leaf), var in zip(ours, theirs, outputs, strict=True):
        name, other = (f"output{jax.tree_util.keystr(one)}" for one in (path, their_path))
        if name != other and any(isinstance(key, jax.tree_util.DictKey) for key in their_path):
            raise PallasLabError(f"The function gives {name} where the reference gives {other}.")
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | numbers.Number):
            raise PallasLabError(f"The reference must give arrays, not a {type(leaf).__name__}.")
        want = np.asarray(plain_value(leaf))
        if want.shape != var.shape:
            raise PallasLabError(
                f"{name} has the shape {var.shape}, but the reference's has {want.shape}."
            )
        expected.append((name, want))
    return expected


def verify(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    *args: Any,
    topology: Topology | str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **options: Any,
) -> Verification:
    """Simulates `fn(*args)` at exact and at TPU matmul precision, and compares with a reference.

    An element matches if it is within `atol + rtol * abs(expected)`. Integers must be equal.

    Args:
      fn: The function with the kernel.
      reference: Gives the expected outputs from the same arguments, in NumPy or plain JAX.
        If it calls a Pallas kernel, it is simulated at exact precision.
      *args: As for `simulate`.
      topology: As for `simulate`.
      rtol: By default it suits the output's dtype, and at TPU precision the matmuls' rounding too.
      atol: By default `rtol` times the root mean square of the expected output.
      **options: As for `simulate`, except `matmul_precision`.
    """
    if "matmul_precision" in options:
        raise PallasLabError(
            "verify tries both matmul precisions, so it takes no matmul_precision."
        )
    if not callable(reference):
        raise PallasLabError(
            "The reference must be a function of the same arguments, such as `lambda x: 2 * x`."
        )
    check_tolerances(rtol, atol)
    checked = Options.of(options)
    traced = trace(fn, args, topology)
    main = convert(traced).main
    given = _reference_outputs(reference, args, traced.topology, checked)
    expected = _expected(given, traced.out_tree, main.outputs)
    dots = [
        op for op in main.walk() if op.name == "dot_general" and op.inputs[0].dtype == np.float32
    ]
    passes = min(map(mxu.passes, dots), default=6)
    runs = {"exact": execute(traced, checked)}
    runs["tpu"] = (
        runs["exact"]
        if passes == 6
        else execute(traced, Options(matmul_precision="tpu", **options))
    )
    comparisons = []
    for precision, run in runs.items():
        floor = {1: 2e-2, 3: 2e-4}.get(passes, 0) if precision == "tpu" else 0
        leaves = jax.tree.leaves(run.outputs)  # There are none if the run did not finish.
        for got, (name, want), var in zip(leaves, expected, main.outputs, strict=False):
            comparisons.append(
                compare_arrays(
                    name, precision, plain_value(got), want, _layout(main, var), rtol, atol, floor
                )
            )
    return Verification(runs["exact"], comparisons)
