"""The engine's process: it takes the state directory, and serves clients until it is stopped."""

import contextlib
import gc
import logging
import logging.handlers
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from typing import NoReturn
lazy import asyncio

from gridtui.engine.preload import preload_installation
from gridtui.engine.process_setup import close_output, set_process_name
from gridtui.engine.watchdog import spawn_peer
from gridtui.errors import GridtuiError
from gridtui.runner.shared.heap import retain_freed_memory
from gridtui.runner.shared.node_info import restore_locale_variable
from gridtui.state_directory import StateDirectory
lazy from gridtui.config.watching import watch_files
lazy from gridtui.engine import maintenance
lazy from gridtui.engine.crash_recovery import exit_after_exception
lazy from gridtui.engine.directory_lease import DirectoryLease
lazy from gridtui.engine.downtime import save_stop_time
lazy from gridtui.engine.file_waiter import run_file_wait_loop
lazy from gridtui.engine.main_loop import Engine
lazy from gridtui.engine.server.listener import accept_clients, open_listener
lazy from gridtui.engine.server.schedule_handlers import submit_scheduled_job
lazy from gridtui.engine.server.shared_access import SharedAccessServer
lazy from gridtui.engine.storage.store import Store

log = logging.getLogger("gridtui.engine")

_NOTIFICATION_GRACE_SECONDS = 5
_WATCHDOG_RETRY_SECONDS = 1


def main(is_restart: bool) -> None:
    """Lock the state directory and run the engine, or print why it cannot start."""
    set_process_name("gridtui-engine")
    _import_modules()
    restore_locale_variable()
    retain_freed_memory()
    directory = StateDirectory.from_environ()
    lease = None
    try:
        lease = DirectoryLease.acquire(directory, is_restart=is_restart)
        if lease is None:
            return
        handler = logging.handlers.RotatingFileHandler(
            directory.log_path, maxBytes=2**20, backupCount=1, errors="backslashreplace"
        )
        logging.basicConfig(handlers=[handler], format="%(asctime)s %(message)s")
        store = Store(directory.path / "store.sqlite")
        asyncio.run(_run_engine(directory, store, lease))
    except (GridtuiError, OSError) as error:
        if lease:
            lease.roll_back()
        if isinstance(error, OSError):
            sys.exit(f"The engine cannot start in {directory.path}: {error.strerror}.")
        sys.exit(str(error))


def _import_modules() -> None:
    """Perform all lazy imports, with the garbage collector off because they create no garbage."""
    gc.disable()
    preload_installation()
    maintenance.configure_gc()
    gc.enable()


async def _run_engine(directory: StateDirectory, store: Store, lease: DirectoryLease) -> None:
    """Serve clients and run the background tasks until a stop request, then exit the process."""
    try:
        engine = Engine(directory, store, lease)
    except GridtuiError, OSError:
        raise
    except Exception as error:
        exit_after_exception(lease, error)
    loop = asyncio.get_running_loop()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, engine.stop_requested.set)
    loop.add_signal_handler(signal.SIGHUP, engine.reload_config)
    listener = open_listener(directory)
    socket_inode = maintenance.get_socket_inode(directory)
    shared_access = SharedAccessServer(engine)
    watchdog_channel = _report_ready()
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(accept_clients(engine, listener))
            tasks.create_task(shared_access.run_socket_check_loop())
            tasks.create_task(_replace_killed_watchdogs(engine, watchdog_channel))
            tasks.create_task(watch_files(lambda: directory.config_paths, engine.reload_config))
            tasks.create_task(maintenance.run_maintenance_loop(engine, socket_inode))
            tasks.create_task(maintenance.run_gc_loop(engine.state))
            tasks.create_task(engine.trace_checkpointer.run_checkpoint_loop())
            tasks.create_task(engine.forecaster.run_forecast_loop())
            tasks.create_task(engine.usage_sampler.run_sampling_loop())
            tasks.create_task(run_file_wait_loop(engine.scheduler))
            submit_job = partial(submit_scheduled_job, engine)
            tasks.create_task(engine.schedule_manager.run_forever(submit_job))
            await engine.stop_requested.wait()
            shared_access.close()
            await _stop_engine(engine, socket_inode)
    except ExceptionGroup as errors:
        exit_after_exception(lease, errors.exceptions[0])


def _report_ready() -> socket.socket:
    """Notify the watchdog that the engine is listening, and return the socket to the watchdog."""
    channel = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    with open(os.devnull, "rb") as null_file:
        os.dup2(null_file.fileno(), sys.stdin.fileno())
    close_output()
    with contextlib.suppress(OSError):
        channel.send(b"+")
    return channel


async def _replace_killed_watchdogs(engine: Engine, channel: socket.socket) -> None:
    """Start a new watchdog whenever the current one, the peer of `channel`, exits."""
    engine.watchdog_pid = os.getppid()
    process = None
    while True:
        with channel, contextlib.suppress(OSError):
            channel.setblocking(False)
            await asyncio.get_running_loop().sock_recv(channel, 1)
        # A status of 0 or more means that the replacement could not start.
        if process and await asyncio.to_thread(process.wait) >= 0:
            await asyncio.sleep(_WATCHDOG_RETRY_SECONDS)
        process, channel = await _spawn_watchdog()
        engine.watchdog_pid = process.pid


async def _spawn_watchdog() -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start a watchdog for this process, and retry for as long as that fails."""
    arguments = "--attach", str(os.getpid())
    while True:
        with contextlib.suppress(OSError):
            return spawn_peer("gridtui.engine", *arguments, output=subprocess.DEVNULL)
        await asyncio.sleep(_WATCHDOG_RETRY_SECONDS)


async def _stop_engine(engine: Engine, socket_inode: int | None) -> NoReturn:
    """Close the socket, the connections and the store, and exit. Not even an error restarts it."""
    directory = engine.state_directory
    try:
        with contextlib.suppress(OSError):
            if maintenance.get_socket_inode(directory) == socket_inode:
                directory.socket_path.unlink()
        engine.trace_checkpointer.save_traces()
        engine.node_executor.close()
        await engine.notifier.wait_for_pending(_NOTIFICATION_GRACE_SECONDS)
        save_stop_time(engine.store)
        engine.store.close()
    except Exception:
        log.exception("The engine failed as it stopped")
    engine.lease.release()
    # Threads blocked on the network or on a file would delay a normal exit.
    os._exit(0)


if __name__ == "__main__":
    main(is_restart="--restart" in sys.argv)
