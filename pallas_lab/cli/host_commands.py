"""`pallas-lab targets`: the places where a notebook can run."""

from collections.abc import Callable, Sequence

import click

from pallas_lab.errors import PallasLabError
from pallas_lab.launch import chips, gcloud, hosts, installing, preflight, ssh
from pallas_lab.launch.targets import host_target, refresh_targets
from pallas_lab.text import table_text


def report(checks: Sequence[preflight.Check]) -> None:
    """Prints checks, and exits with status 1 if one is an error."""
    width = max(len(check.name) for check in checks)
    for check in checks:
        color = {"ok": "green", "warning": "yellow", "error": "red"}[check.status]
        status = click.style(check.status.ljust(7), color)
        click.echo(f"{status}  {check.name.ljust(width)}  {check.detail}")
        if check.fix:
            click.echo(f"{'':{width + 11}}Run: {check.fix}")
    if any(check.status == "error" for check in checks):
        raise SystemExit(1)


@click.group(invoke_without_command=True)
@click.pass_context
def targets(ctx: click.Context) -> None:
    """List, add and check places to run. Each is a Jupyter kernel."""
    if ctx.invoked_subcommand is None:
        ctx.invoke(list_targets)


@targets.command("list")
def list_targets() -> None:
    """List the targets, and register their kernels with Jupyter."""
    listed, problem = refresh_targets()
    rows = [(target.kernel, target.title, target.detail) for target in listed]
    click.echo(table_text([("KERNEL", "TARGET", "WHERE"), *rows]))
    if busy := chips.busy_text(chips.find_holders(chips.find_chips())):
        click.echo(busy)
    if problem:
        raise PallasLabError(problem)


def _host_options(command: Callable[..., None]) -> Callable[..., None]:
    """The settings of a host. They stay text, so that the hosts file's own rules check them."""
    helps = {
        "--port": "The SSH port.",
        "--identity-file": "The private key.",
        "--python": "The remote Python that has Pallas Lab.  [default: python3]",
        "--directory": "Where remote kernels start.  [default: ~]",
        "--grace-seconds": "How long a kernel outlives its link.  [default: 60]",
        "--send-modules": "yes or no: send the notebook's Python modules.  [default: yes]",
        "--route": "external, internal or iap: how to reach a VM that gcloud lists.",
    }
    for name, text in reversed(helps.items()):
        command = click.option(name, help=text)(command)
    return command


def _given(options: dict[str, str | None]) -> dict[str, str]:
    return {key: value for key, value in options.items() if value is not None}


def _register_kernels() -> None:
    if problem := refresh_targets()[1]:
        raise PallasLabError(problem)


@targets.command()
@click.argument("name")
@click.argument("destinations", nargs=-1)
@_host_options
@click.option("--zone", help="Look NAME up with gcloud, in this zone.")
@click.option("--project", default="", help="The Cloud project, with --zone.")
def add(
    name: str, destinations: tuple[str, ...], zone: str | None, project: str, **options: str | None
) -> None:
    """Add a host, or a slice with one destination for each worker.

    A destination is user@address or an SSH alias. With none, NAME is taken as the alias.
    """
    settings = {"ssh": ",".join(destinations) or name}
    if zone is not None:
        if destinations:
            raise PallasLabError("Give either destinations or --zone, not both.")
        found = {tpu.name: tpu for tpu in gcloud.list_tpus(zone, project)}
        if name not in found:
            known = ", ".join(found) or "none"
            raise PallasLabError(f"gcloud lists no TPU {name!r} in {zone}. It lists: {known}.")
        if not (settings := found[name].settings)["ssh"]:
            raise PallasLabError(f"{name} is {found[name].state} and has no address.")
    host = hosts.Host.parse(name, settings | _given(options))
    hosts.add_host(host)
    _register_kernels()
    click.echo(f"Added the kernel {host_target(host).kernel}.")
    click.echo(f"See whether it is ready: pallas-lab targets check {host.name}")


@targets.command()
@click.argument("name")
@click.argument("destinations", nargs=-1)
@_host_options
def edit(name: str, destinations: tuple[str, ...], **options: str | None) -> None:
    """Change a host's settings, and print them. An empty value restores the default."""
    changes = _given(options | {"ssh": ",".join(destinations) or None})
    host = hosts.edit_host(name, changes) if changes else hosts.find_host(name)
    _register_kernels()
    for key, value in host.settings().items():
        click.echo(f"{key} = {value}")


@targets.command()
@click.argument("name")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def install(name: str, yes: bool) -> None:
    """Install this Pallas Lab on a host, in an environment of its own."""
    host = hosts.find_host(name)
    click.echo(f"This will run on {', '.join(host.ssh)}:\n\n{installing.script()}")
    if not yes:
        click.confirm("Go on?", abort=True)
    click.echo("Installing. This can take a few minutes.")
    report(installing.install(host))


@targets.command()
@click.argument("name")
def remove(name: str) -> None:
    """Forget a host."""
    hosts.remove_host(name)
    refresh_targets()


@targets.command()
@click.argument("name")
def check(name: str) -> None:
    """Log in to a host and say what it lacks."""
    report(preflight.check_host(hosts.find_host(name)))


@targets.command()
@click.option("--zone", help="Also ask gcloud for the TPU VMs of this zone.")
@click.option("--project", default="", help="The Cloud project, with --zone.")
def discover(zone: str | None, project: str) -> None:
    """List SSH aliases and Cloud TPU VMs that could be added."""
    rows = [(alias, "SSH alias", "") for alias in ssh.aliases()]
    if zone is not None:
        rows += [(tpu.name, tpu.accelerator, tpu.state) for tpu in gcloud.list_tpus(zone, project)]
    click.echo(table_text([("NAME", "KIND", "STATE"), *rows]) if rows else "Found none.")
