"""The `engine` commands, which start, stop, reload, query and install the background engine."""

import click

from gridtui.cli.json_output import serialize_engine
from gridtui.cli.output import (
    format_timestamp,
    json_option,
    print_json,
    print_message,
    print_result,
)
from gridtui.client.api import EngineClient
from gridtui.client.engine_service import (
    SystemdService,
    describe_missing_linger,
    list_installed_services,
    select_service,
)
from gridtui.errors import EngineUnavailableError, InvalidInputError
from gridtui.formats.text import format_count
from gridtui.ownership import check_engine_host
from gridtui.protocol.requests import ControlRequest
from gridtui.protocol.responses import EngineStatusResponse
from gridtui.state_directory import StateDirectory


@click.group("engine")
def engine_command() -> None:
    """Start, stop or query the background engine. Other commands start it as needed.

    \b
    Example:
      gridtui engine status
    """


def _describe_engine(status: EngineStatusResponse) -> str:
    jobs = format_count(status.active_job_count, "unfinished job")
    subjobs = format_count(status.live_attempt_count, "live subjob")
    return (
        f"The engine runs on {status.host} as process {status.pid}, since "
        f"{format_timestamp(status.started_at)}, with {jobs} and {subjobs}.\n{status.error_message}"
    ).strip()


@engine_command.command("start")
def start_command() -> None:
    """Start the engine, and resume unfinished jobs.

    \b
    Example:
      gridtui engine start
    """
    print_result(_describe_engine(EngineClient().get_engine_status()))


@engine_command.command("stop")
def stop_command() -> None:
    """Stop the engine. Running subjobs continue, and the rest wait for the next engine.

    \b
    Example:
      gridtui engine stop
    """
    status = EngineClient(autostart=False).stop_engine()
    if status is None:
        print_message("The engine is not running.")
    elif status.active_job_count:
        jobs = format_count(status.active_job_count, "unfinished job")
        print_result(f'Stopped, with {jobs}. To continue, run "gridtui engine start".')
    else:
        print_result("Stopped.")


@engine_command.command("reload")
def reload_command() -> None:
    """Read the configuration now. The engine also detects changes by itself.

    \b
    Example:
      gridtui engine reload
    """
    status = EngineClient(autostart=False).control_engine(ControlRequest("reload"))
    if status.error_message:
        raise InvalidInputError(status.error_message)
    print_result("Reloaded.")


@engine_command.command("status")
@json_option
def status_command(as_json: bool) -> None:
    """Show whether the engine is running. This never starts it.

    \b
    Example:
      gridtui engine status --json
    """
    try:
        status = EngineClient(autostart=False).get_engine_status()
    except EngineUnavailableError:
        status = None
    if as_json:
        print_json({"running": True, **serialize_engine(status)} if status else {"running": False})
    else:
        print_result(_describe_engine(status) if status else "The engine is not running.")


@engine_command.command("install")
@click.option("--dry-run", is_flag=True, help="Print what would be written, and change nothing.")
def install_command(dry_run: bool) -> None:
    """Start the engine at every boot. This adds a systemd user service, or else a crontab line.

    \b
    Example:
      gridtui engine install --dry-run
    """
    directory = StateDirectory.from_environ()
    service = select_service(directory)
    if dry_run:
        print_message(f"Would be installed: {service.description}.")
        print_result(service.render_definition().rstrip("\n"))
    else:
        directory.create_private_directory()
        check_engine_host(directory)
        service.install_service()
        if isinstance(service, SystemdService):
            # A running engine is in a login session, which logind may end.
            EngineClient(directory, autostart=False).stop_engine()
            service.restart_service()
        status = EngineClient(directory).get_engine_status()
        print_result(f"Installed: {service.description}.\n{_describe_engine(status)}")
    if isinstance(service, SystemdService) and (warning := describe_missing_linger()):
        print_message(warning)


@engine_command.command("uninstall")
@click.option("--dry-run", is_flag=True, help="Print what would be removed, and change nothing.")
def uninstall_command(dry_run: bool) -> None:
    """Undo "engine install". A running engine continues.

    \b
    Example:
      gridtui engine uninstall
    """
    services = list_installed_services(StateDirectory.from_environ())
    for service in services:
        if not dry_run:
            service.uninstall_service()
        print_result(f"{'Would be removed' if dry_run else 'Removed'}: {service.description}.")
    if not services:
        print_message("The engine is not installed.")
