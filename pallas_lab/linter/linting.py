"""All that can be said of a traced function without libtpu: lowering, and then the rules."""

import dataclasses
import re
from collections.abc import Sequence

from pallas_lab.frontend.export.exporter import Lowering, lower, lowerable
from pallas_lab.frontend.export.kernel_sites import KernelSite
from pallas_lab.frontend.export.refusals import Refusal
from pallas_lab.frontend.tracing.tracer import Traced
from pallas_lab.linter import hints, rules
from pallas_lab.linter.compiler_words import cut, headline_of, operand_at, places_in, quoting
from pallas_lab.results.finding import Finding
from pallas_lab.topology import Topology


def lowering_of(traced: Traced) -> Lowering:
    if "lowering" not in traced.derived:
        traced.derived["lowering"] = lower(traced)
    return traced.derived["lowering"]


def lint_findings(traced: Traced) -> list[Finding]:
    """Lowers for the TPU and applies every rule. Errors come first."""
    lowered, lowering = lowerable(traced), lowering_of(traced)
    names = {op: site.name for site in lowered.kernels for op in site.calls}
    ruled = rules.check_program(lowered.program, traced.topology, traced.compiler_options, names)
    refused = [from_refusal(r, lowered.kernels, traced.topology) for r in lowering.refusals]
    findings = [
        dataclasses.replace(f, severity="warning") if f.kind == "unsupported" else f
        for f in _merged(refused, ruled, lowering)
    ]
    return sorted(findings, key=lambda finding: finding.severity != "error")


def lint_errors(traced: Traced) -> list[Finding]:
    """The certain rejections."""
    return [finding for finding in lint_findings(traced) if finding.severity == "error"]


def _first_line(finding: Finding) -> tuple[str, int] | None:
    return next(((place.file, place.line) for place in finding.locations), None)


def _merged(refused: list[Finding], ruled: list[Finding], lowering: Lowering) -> list[Finding]:
    """Where Pallas and a rule find the same fault, the rule words it and Pallas is quoted."""
    said = {_first_line(finding): finding for finding in refused[::-1]}
    kept = []
    for finding in ruled:
        rule, twin = finding.details.get("rule"), said.get(_first_line(finding))
        if rule in rules.ALSO_IN_LOWERING and twin is not None:
            refused = [f for f in refused if not _is_same_fault(f, twin)]
            message = f"{finding.message}\n{_quote(twin)}"
            details = {**twin.details, **finding.details}
            kept.append(dataclasses.replace(finding, message=message, details=details))
        elif rule in rules.ALSO_IN_LOWERING:
            kept += [] if lowering.is_complete else [finding]
        elif twin is None or rule in ("vmem", "smem"):
            kept.append(finding)
    return list({(f.message, _first_line(f)): f for f in refused}.values()) + kept


def _is_same_fault(finding: Finding, other: Finding) -> bool:
    return _first_line(finding) == _first_line(other) and _quote(finding) == _quote(other)


def _quote(finding: Finding) -> str:
    headline, _, rest = finding.message.partition("\n")
    return rest or f"Pallas says: {headline}."


def from_refusal(refusal: Refusal, sites: Sequence[KernelSite], topology: Topology) -> Finding:
    """A finding for what Pallas would not lower."""
    site = next((site for site in sites if site.name == refusal.kernel), None)
    words, frames = refusal.words, refusal.frames
    if site is None and (not refusal.primitive or re.search("callback|debug", refusal.primitive)):
        return Finding(
            "unsupported",
            f"this function cannot be sent to the compiler\n{refusal.error_type}: {cut(words)}",
            "Compile the part that calls the kernel, without host callbacks such as "
            "jax.pure_callback around it.",
            locations=tuple(places_in(None, frames[:1], "")),
        )
    hint = hints.for_words(words, operand_at(site, frames, refusal.primitive), topology)
    # The rest describes the BlockSpec, which the finding points at, in Pallas's own terms.
    brief = re.split(r" ?Block spec for ", words)[0]
    where = places_in(site, frames, refusal.primitive)
    speaker = "Pallas" if site else "JAX"
    finding = quoting(headline_of(brief), words, speaker, hint if site else "", where, site, brief)
    return dataclasses.replace(finding, details={**finding.details, "raises": refusal.error_type})
