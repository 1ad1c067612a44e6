"""Applies the rules to a program. Nothing here lowers."""

from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType

from pallas_lab.linter import alignment, blocks, budgets, memory_spaces, operations, subcores
from pallas_lab.linter.problems import Problem, Subject, as_finding, places
from pallas_lab.program.ir import Op, Program
from pallas_lab.results.finding import Finding
from pallas_lab.topology import Topology

# Pallas lowering checks these too, and where it has run it has the last word.
ALSO_IN_LOWERING = ("block-shape", "hbm-access", "scalar-store")
_NO_OPTIONS: Mapping[str, object] = MappingProxyType({})


def _quick_problems(subject: Subject, options: Mapping[str, object]) -> Iterator[Problem]:
    yield from blocks.check_block_shapes(subject)
    yield from budgets.check_vmem(subject, options)
    yield from budgets.check_smem(subject)
    yield from subcores.check_subcore_memory(subject)
    yield from budgets.check_kernel_hbm(subject)
    yield from memory_spaces.check_accesses(subject)


def _other_problems(subject: Subject) -> Iterator[Problem]:
    yield from blocks.check_tall_tiles(subject)
    yield from memory_spaces.check_dma_semaphores(subject)
    yield from subcores.check_subcore_operations(subject)
    yield from alignment.check_alignment(subject)
    yield from operations.check_operations(subject)


def _once_each(problems: Iterable[Problem]) -> list[Problem]:
    """An unrolled loop breaks a rule many times on one line. The surest stands for them all."""
    kept: dict[object, Problem] = {}
    for problem in problems:
        key = problem.rule, tuple(problem.frames), problem.note
        if key not in kept or problem.is_certain > kept[key].is_certain:
            kept[key] = problem
    return list(kept.values())


def _findings(
    program: Program,
    topology: Topology,
    options: Mapping[str, object],
    names: Mapping[Op, str] | None,
) -> list[Finding]:
    """With no `names`, only the quick rules."""
    found: dict[object, Finding] = {}
    for op in program.main.walk():
        if op.name != "kernel":
            continue
        subject = Subject((names or {}).get(op) or op.params["kernel"].name, op, topology)
        problems = list(_quick_problems(subject, options))
        if names is not None:
            problems += _other_problems(subject)
        for finding in map(subject.finding, _once_each(problems)):
            # Calls of one kernel differ only in the last line, which is the caller's.
            found.setdefault((finding.message, finding.locations[:1]), finding)
    findings = list(found.values())
    if not any(finding.details["rule"] == "hbm" for finding in findings):
        for problem in budgets.check_function_hbm(program, topology):
            findings.append(as_finding(problem, places(problem.frames, problem.note), None))
    return findings


def quick_errors(
    program: Program, topology: Topology, compiler_options: Mapping[str, object] = _NO_OPTIONS
) -> list[Finding]:
    """The certain rejections that cost next to nothing: budgets, block shapes, loads from HBM."""
    findings = _findings(program, topology, compiler_options, None)
    return [finding for finding in findings if finding.severity == "error"]


def check_program(
    program: Program, topology: Topology, options: Mapping[str, object], names: Mapping[Op, str]
) -> list[Finding]:
    """Every rule. `names` are what the report calls each kernel."""
    return _findings(program, topology, options, names) + _not_modelled(program)


def _not_modelled(program: Program) -> list[Finding]:
    """The rules cannot see into what the program leaves out."""
    left_out: dict[str, Op] = {}
    for op in program.main.walk():
        if op.name in ("unsupported", "internal_error"):
            left_out.setdefault(op.params.get("what", "an operation"), op)
    return [
        Finding(
            "unsupported",
            f"{what} was not checked, beyond Pallas lowering\n"
            "The rules on memory, alignment and types were not applied to it.",
            "lab.compile checks all of it, where libtpu is installed.",
            severity="warning",
            locations=tuple(places(op.frames, "")),
        )
        for what, op in left_out.items()
    ]
