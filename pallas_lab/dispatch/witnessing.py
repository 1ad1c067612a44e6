"""`run.witness`: a race, replayed so that it goes the other way."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from pallas_lab.checks import deadlock, stops, wording
from pallas_lab.checks.evidence import Evidence
from pallas_lab.dispatch.preparing import results
from pallas_lab.dispatch.replaying import Replay
from pallas_lab.errors import PallasLabError
from pallas_lab.frontend.conversion.converter import plain_value
from pallas_lab.record.events import WRITES, Copy
from pallas_lab.record.run_record import Moment, Record
from pallas_lab.results.finding import Finding
from pallas_lab.results.named_value import differing_elements, exact_text
from pallas_lab.results.run import Run
from pallas_lab.results.saving import Usual
from pallas_lab.results.trace import Trace
from pallas_lab.stepping.witness_times import WitnessTables
from pallas_lab.stepping.witnesses import Execution, Witness, find_witness
from pallas_lab.timing.catalog import describe_code


def _ends(record: Record, finding: Finding) -> list[tuple[Moment, bool]]:
    if finding.kind != "race":
        raise PallasLabError(f"Only a race has a witness, and this finding is {finding.kind}.")
    moments = [Moment(one["lane"], one["event"]) for one in finding.details.get("moments", ())]
    is_pair = "writes" in finding.details
    events = list(map(record.event, moments)) if is_pair else []
    copies = [event for event in events if isinstance(event, Copy)]
    if not is_pair or (not copies and moments[0].core == moments[1].core):
        raise PallasLabError(
            "This race depends on what the compiler does, not on an order of cores and DMAs that "
            "could be replayed, so it has no witness."
        )
    written = {buffer for event in events for buffer, _, use in event.uses() if use in WRITES}
    if any(one.ids and one.ids[0] in written for one in copies):
        raise PallasLabError(
            "The simulator reads the ids of an indirect copy when it starts, so it cannot show "
            "them being overwritten."
        )
    return list(zip(moments, finding.details["writes"], strict=True))


def _event_text(record: Record, at: Moment) -> str:
    event = record.event(at)
    frames, role = record.sites[event.site].frames, record.sites[event.site].role
    what = role or ("DMA" if isinstance(event, Copy) else type(event).__name__.lower())
    return f"the {what}{f' of line {frames[0][1]}' if frames else ''}{wording.on(record, at.core)}"


def _changes(usual: Any, outputs: Any) -> Iterator[str]:
    for (path, before), after in zip(
        jax.tree.leaves_with_path(usual), jax.tree.leaves(outputs), strict=True
    ):
        before, after = plain_value(before), plain_value(after)
        if (changed := differing_elements(before, after)).any():
            index = tuple(map(int, np.unravel_index(changed.argmax(), changed.shape)))
            name = f"output{jax.tree_util.keystr(path)}"
            yield (
                f"{changed.sum():,} of {changed.size:,} elements of {name} change: the first, at "
                f"{list(index)}, from {exact_text(before[index])} to {exact_text(after[index])}."
            )


def _story(record: Record, witness: Witness, usual: Any, outputs: Any) -> str:
    late, early = (_event_text(record, at) for at in (witness.order.at, witness.overtaking))
    if witness.order.is_held:
        order = f"In this order a core is slow, so {late} comes after {early}."
    else:
        order = f"In this order {late} is slow, and is not done when {early} comes."
    if outputs is None:
        return f"{order} The run does not finish."
    if usual is None:
        return f"{order} The run finishes."
    same = "The outputs stay the same: the racing values are equal here, or reach no output."
    return f"{order} {' '.join(_changes(usual, outputs)) or same}"


def witness_run(replay: Replay, finding: Finding, inspect: Callable[[Replay, Record], Any]) -> Run:
    """`inspect` makes the inspector of the new run."""
    if replay.conditions.hold or replay.conditions.is_late:
        raise PallasLabError("This run is a witness already. Ask the run that it came from.")
    usual, traced = Execution.of(replay), replay.traced
    ends = _ends(usual.record, finding)
    if (witness := find_witness(replay, usual, ends)) is None:
        raise PallasLabError(
            "No order that was tried makes this race go the other way, though nothing rules it "
            "out. That happens if a core polls a semaphore, or the DMA is one that ends a scope."
        )
    record, order = witness.execution.record, witness.order
    before, outputs = results(traced, usual.record.outputs), results(traced, record.outputs)
    story = _story(usual.record, witness, before, outputs)
    details = finding.details | wording.moments(*(order.moved(at) for at, _ in ends))
    headline = finding.message.partition("\n")[0]
    findings = [dataclasses.replace(finding, message=f"{headline}\n{story}", details=details)]
    if outputs is None:
        errors = [entry for entry in record.faults if entry[1].severity == "error"]
        findings += stops.findings_of(record, errors)
        findings += deadlock.find(Evidence(replay.prepared.code.program, record, None))
    record.outputs, record.replicas = None, []
    described, costs = describe_code(record.sites), replay.prepared.costs
    again = copy.copy(replay)
    again.conditions = dataclasses.replace(replay.conditions, **order.conditions())
    inspector = inspect(again, record)
    return Run(
        traced.name,
        "simulator",
        traced.topology.name,
        outputs,
        findings,
        Trace(lambda: WitnessTables(witness, described, costs)),
        finished=outputs is not None,
        values=inspector.event_values,
        live=True,
        inspector=inspector,
        witness_of=Usual(before),
    )
