"""The `pallas-lab` command. Subcommands load on use, so that none waits for JAX needlessly."""

import os
import pkgutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import click

import pallas_lab
from pallas_lab.errors import PallasLabError
from pallas_lab.launch import tutorials

_LAZY = {
    "check": ("pallas_lab.cli.check:check", "Check the kernels in a file."),
    "doctor": ("pallas_lab.cli.doctor:doctor", "Report versions, chips, compiler and extension."),
    "targets": ("pallas_lab.cli.host_commands:targets", "List, add and check places to run."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *_LAZY]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _LAZY:
            return pkgutil.resolve_name(_LAZY[cmd_name][0])
        return super().get_command(ctx, cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [(name, command.get_short_help_str(70)) for name, command in self.commands.items()]
        with formatter.section("Commands"):
            formatter.write_dl(rows + [(name, text) for name, (_, text) in _LAZY.items()])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = {name for option in self.get_params(ctx) for name in option.opts}
        is_for_open = not args or (args[0].startswith("-") and args[0] not in own)
        return super().parse_args(ctx, ["open", *args] if is_for_open else args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PallasLabError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(pallas_lab.__version__, prog_name="pallas-lab")
def main() -> None:
    """Simulate, debug, compile and launch Pallas TPU kernels. With no command, `open` runs."""


@main.command("open", context_settings={"ignore_unknown_options": True})
@click.option(
    "--directory",
    type=click.Path(file_okay=False, path_type=Path),
    default=tutorials.DIRECTORY,
    show_default=True,
    help="Where the tutorials go. Files already there are kept.",
)
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def open_lab(directory: Path, options: tuple[str, ...]) -> None:
    """Open JupyterLab on the tutorials. Other OPTIONS go to JupyterLab."""
    first = tutorials.copy_tutorials(directory).resolve()
    root = Path.cwd() if first.is_relative_to(Path.cwd()) else first.parent
    command = [sys.executable, "-P", "-m", "pallas_lab.cli.jupyterlab", str(first)]
    if not any("root_dir" in option or "notebook-dir" in option for option in options):
        command.append(f"--ServerApp.root_dir={root}")
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in options:
        command.append("--allow-root")  # TPU containers commonly have no other user.
    if sys.platform == "win32":  # Its `execv` returns to the prompt, and splits words at spaces.
        raise SystemExit(subprocess.call([*command, *options]))
    os.execv(sys.executable, [*command, *options])
