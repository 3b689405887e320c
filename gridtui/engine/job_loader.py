"""Loads the unfinished jobs at startup, and quarantines any that cannot be loaded."""

import logging
import sqlite3

from gridtui.core.model import Job
from gridtui.core.scheduler import Scheduler
from gridtui.engine.clock import get_engine_time
from gridtui.engine.crash_recovery import CrashHistory
from gridtui.engine.directory_lease import DirectoryLease
from gridtui.engine.storage.store import Store
from gridtui.errors import GridtuiError, InvalidInputError

log = logging.getLogger(__name__)


class JobLoadError(InvalidInputError):
    """A stored job does not fit in memory, or its record is invalid."""


def load_stored_job(store: Store, job_id: int) -> Job | None:
    """Return job `job_id`, or None if `store` does not have it. May raise JobLoadError."""
    try:
        return store.load_job(job_id)
    except GridtuiError as error:
        raise JobLoadError(error.message) from None
    except MemoryError:
        raise JobLoadError("The engine ran out of memory.") from None
    except sqlite3.OperationalError:
        raise
    except (sqlite3.Error, ValueError, LookupError) as error:
        cause = str(error)[:200]
        raise JobLoadError(f"Job {job_id}'s record in the store is invalid: {cause}.") from None


def restore_active_jobs(
    scheduler: Scheduler, store: Store, lease: DirectoryLease, crash_history: CrashHistory
) -> None:
    """Restore each unfinished job of `store`, or a placeholder with the cause of the failure."""
    for job_id in store.list_active_job_ids():
        # If loading kills the process, the next engine reads the job's id from this record.
        lease.update_record(lease.record._replace(job_id=job_id, is_loading=True))
        job, cause = None, crash_history.find_skip_reason(job_id)
        try:
            job = None if cause else load_stored_job(store, job_id)
        except JobLoadError as error:
            cause = error.message
        if job:
            scheduler.restore_job(job)
        else:
            log.warning("Job %d was quarantined. %s", job_id, cause)
            now, cause = get_engine_time(), cause or "Its plan is missing from the store."
            placeholder, node_names = store.quarantine_job(job_id, now)
            scheduler.handle_job_quarantined(now, placeholder, cause, node_names)
    lease.update_record(
        lease.record._replace(job_id=None, is_loading=False, started_at=get_engine_time())
    )
