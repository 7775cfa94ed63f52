"""The `launch`, `status`, `logs` and `stop` commands."""

import shlex
from typing import Annotated

import typer

import pretrain
from pretrain.cli.progress import show_progress
from pretrain.errors import UserError
from pretrain.launchers.base import DEFAULT_RESTARTS, build_command, get_output_directory

app = typer.Typer()

ClusterArgument = Annotated[str, typer.Argument(metavar="CLUSTER", help="Path of the cluster's YAML file.")]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The job's --out, exactly as written at launch.")]
DevicesOption = Annotated[int | None, typer.Option(min=1, metavar="M", help="Devices per 'local' process. Default: 1.")]
RestartsOption = Annotated[int | None, typer.Option(min=0, help=f"Maximum restart count. Default: {DEFAULT_RESTARTS}.")]


@app.command("launch")
def launch_job(
    cluster: Annotated[str, typer.Argument(metavar="CLUSTER", help="Path of a cluster's YAML file, or 'local'.")],
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND ...", help="One of train, finetune, prepare.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print what would be submitted, and exit.")] = False,
    processes: Annotated[int | None, typer.Option(min=1, metavar="N", help="Number of 'local' processes.")] = None,
    devices_per_process: DevicesOption = None,
    restarts: RestartsOption = None,
) -> None:
    """Run a command as a multi-process job, on this machine or on a cluster."""
    get_output_directory(command)  # validates the command
    if cluster == "local" and not processes:
        raise UserError("'launch local' requires --processes N.")
    if cluster != "local" and (processes or devices_per_process):
        raise UserError(f"--processes and --devices-per-process apply only to 'launch local', not to {cluster}.")
    overrides = {} if restarts is None else {"restarts": restarts}
    with show_progress():
        if processes and dry_run:
            print(f"{shlex.join(build_command(command))}\n" * processes, end="")
        elif processes:
            raise typer.Exit(pretrain.launch_local(command, processes, devices_per_process or 1, **overrides))
        else:
            launcher = pretrain.open_cluster(cluster).model_copy(update=overrides)
            if not dry_run:
                raise typer.Exit(launcher.launch(command))
            print(launcher.describe(command), end="")


@app.command("status")
def print_status(cluster: ClusterArgument, run: RunArgument) -> None:
    """Print the status of a job on a cluster."""
    print(pretrain.open_cluster(cluster).status(run), end="")


@app.command("logs")
def print_logs(cluster: ClusterArgument, run: RunArgument) -> None:
    """Print the most recent output of a job on a cluster."""
    print(pretrain.open_cluster(cluster).logs(run), end="")


@app.command("stop")
def stop_job(cluster: ClusterArgument, run: RunArgument) -> None:
    """Make a job on a cluster save a checkpoint and exit."""
    print(pretrain.open_cluster(cluster).stop(run), end="")
