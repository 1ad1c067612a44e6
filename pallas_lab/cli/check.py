"""`pallas-lab check`: runs a script with its kernel calls sent to the simulator."""

import contextlib
import json
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import click

from pallas_lab.errors import PallasLabError
from pallas_lab.text import plural

if TYPE_CHECKING:
    from pallas_lab.gating.tally import Tally
    from pallas_lab.results.run import Run

_FAULTY, _BROKEN, _NOTHING_CHECKED = 1, 2, 3


def _run_script(script: str, arguments: tuple[str, ...]) -> str | None:
    """How the script failed, if it did."""
    with (
        mock.patch.object(sys, "argv", [script, *arguments]),
        mock.patch.object(sys, "path", [os.path.dirname(os.path.abspath(script)), *sys.path]),
    ):
        try:
            runpy.run_path(os.path.abspath(script), run_name="__main__")
        except SystemExit as stop:
            return f"The script exited with {stop.code!r}." if stop.code else None
        except Exception:
            return traceback.format_exc()
    return None


def _text(runs: list["Run"], tally: "Tally", failure: str | None) -> str:
    findings = list(dict.fromkeys(finding for run in runs for finding in run.findings))
    errors, allowed = sum(f.fails for f in findings), sum(f.allowed for f in findings)
    total = (
        f"{plural(len(runs), 'kernel call')} simulated: {plural(errors, 'error')}, "
        f"{plural(len(findings) - errors - allowed, 'warning')}"
        f"{f', {allowed:,} allowed' if allowed else ''}."
    )
    nothing = "No Pallas call was intercepted, so no kernel was checked."
    unused = "\n".join(f"Allows nothing: {name}" for name in tally.unused_allowances())
    told = [f"{finding}\nId: {finding.details.get('id', '')}" for finding in findings]
    return "\n\n".join(filter(None, [*told, failure, unused, total if runs else nothing]))


def _json(runs: list["Run"], ok: bool, topology: str, failure: str | None) -> str:
    """Version 1 knows of no allowed findings, so only their `details` say so."""
    described = [
        {
            "name": run.name,
            "ok": all(finding.severity != "error" for finding in run.findings),
            "estimated_seconds": run.estimated_seconds,
            "findings": [
                {key: value for key, value in finding.to_json().items() if key != "allowed"}
                for finding in run.findings
            ],
        }
        for run in runs
    ]
    result = {"version": 1, "ok": ok, "topology": topology, "script_error": failure}
    return json.dumps(result | {"runs": described}, indent=2)


@click.command()
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--topology", default="v5e:2x4", show_default=True, help="The slice to simulate.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print JSON; the script's own output goes to stderr."
)
@click.option(
    "--save",
    type=click.Path(dir_okay=False),
    help="Save the first faulty run, or else the last run.",
)
@click.option(
    "--allow", multiple=True, metavar="KIND", help="A kind of finding that is no failure."
)
@click.option(
    "--report", multiple=True, metavar="FILE", help="Write SARIF (.sarif) or JSON (.json)."
)
@click.option("--baseline", metavar="FILE", help="Allow the findings that this file lists.")
@click.option("--update-baseline", is_flag=True, help="Accept today's errors into the baseline.")
@click.option("--lint-errors", is_flag=True, help="Fail on what the compiler is sure to reject.")
@click.option("--dma-order", type=click.Choice(["any", "fifo"]), default="any", show_default=True)
@click.option(
    "--check-nans", is_flag=True, help="Report the first line that makes a NaN or an infinity."
)
def check(
    script: str,
    arguments: tuple[str, ...],
    topology: str,
    as_json: bool,
    save: str | None,
    allow: tuple[str, ...],
    report: tuple[str, ...],
    baseline: str | None,
    update_baseline: bool,
    lint_errors: bool,
    **options: Any,
) -> None:
    """Check the kernels that SCRIPT calls. Arguments after -- go to the script.

    Exits with 1 on an error finding, 2 if the script fails otherwise, and 3 if it calls no kernel.
    """
    from pallas_lab.checks.verdict import KINDS
    from pallas_lab.dispatch.interception import use_cpu_devices
    from pallas_lab.gating.gate import Gate
    from pallas_lab.gating.settings import Settings

    try:
        chosen = use_cpu_devices(topology)
        settings = Settings.of(chosen, allow, report, baseline, update_baseline, lint_errors)
    except PallasLabError as error:
        raise click.UsageError(str(error)) from None
    gate, tally, root = Gate(settings.policy), settings.tally(), Path.cwd()
    output = contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout)
    with output, settings.simulating(gate, [*KINDS, "compile-error"], **options) as runs:
        failure = _run_script(script, arguments)
    seen = gate.seen(Path(script).name, runs)
    seen.is_complete = failure is None
    tally.add(seen)
    faulty = [run for run in runs if not run.ok]
    status = _FAULTY if faulty else _BROKEN if failure else 0 if runs else _NOTHING_CHECKED
    written = settings.finish(tally, root)
    click.echo(
        _json(runs, status == 0, chosen.name, failure) if as_json else _text(runs, tally, failure)
    )
    for line in written:
        click.echo(f"{line[0].upper()}{line[1:]}.", err=as_json)
    if save and runs:
        (faulty or runs[-1:])[0].save(save)
    sys.exit(status)
