"""Times `lab.lint` against tracing and lowering alone, and its quick rules against `lab.simulate`.

    python benchmarks/lint.py [--repeats N]

The sides take turns, and no cache answers for any. Exits 1 if lint takes over twice the time of
tracing and lowering, or its quick rules over 5% of a simulation.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

os.environ |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
sys.path.insert(0, str(Path(__file__).parents[1]))

import jax

import pallas_lab as lab
from pallas_lab.frontend.conversion.to_program import convert
from pallas_lab.frontend.tracing.tracer import trace, tracing_context
from pallas_lab.linter.rules import quick_errors
from pallas_lab.text import table_text, time_text
from tests.kernels import cases


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def sample(path):
    """Bare, lint, the quick rules and, for the kernels of the speed benchmark, a simulation."""
    case = cases.load(path)
    topology = lab.Topology(case.TOPOLOGY)
    mesh = topology.mesh(case.MESH) if case.MESH else None
    fn, args = case.build(mesh)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)

    def bare():
        with tracing_context(topology, mesh):
            jax.jit(lambda *values: fn(*values)).trace(*shapes).lower(lowering_platforms=("tpu",))

    traced = trace(fn, args, topology)
    program = convert(traced)
    is_timed = path.parent.name == "speed"
    simulated = seconds(lambda: lab.simulate(fn, *args, topology=topology)) if is_timed else 0
    traced.derived.clear()
    linted = seconds(lambda: lab.lint(fn, *args, topology=topology).raise_on_error())
    return seconds(bare), linted, seconds(lambda: quick_errors(program, topology)), simulated


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    rows = [("kernel", "trace and lower", "lab.lint", "ratio", "quick rules", "of simulate")]
    falls_short = False
    for path in cases.collect([cases.HERE / "speed", cases.HERE / "production"]):
        samples = [sample(path) for _ in range(repeats + 1)][1:]
        bare, linted, quick, simulated = map(statistics.median, zip(*samples, strict=True))
        share = quick / simulated if simulated else 0
        falls_short |= linted > 2 * bare or share > 0.05
        times = (*map(time_text, (bare, linted)), f"{linted / bare:.2f}", time_text(quick))
        rows.append((path.stem, *times, f"{share:.2%}" if share else ""))
    print(f"JAX {jax.__version__}, medians of {repeats}")
    print(table_text(rows, right=range(1, 6)))
    return int(falls_short)


if __name__ == "__main__":
    sys.exit(main())
