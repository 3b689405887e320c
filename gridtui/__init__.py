"""A job console for operators at an SSH terminal, and its Python API.

Example:
    job = gridtui.submit(kind="sweep", params={"lr": [0.1, 0.01]}, command=["./train", "{lr}"])
    job.wait()
    rows = job.get_results()
"""

# The API is imported on first use. Every command imports this module, and so do Python versions
# that can run only the runner or the parsers, so it must not use `lazy import` or other new syntax.

import importlib

from gridtui.version import __version__

__all__ = [
    "GridtuiError",
    "Job",
    "JobStatus",
    "WaitTimeoutError",
    "__version__",
    "get_job",
    "list_jobs",
    "submit",
    "submit_file",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gridtui.api.functions import get_job, list_jobs, submit, submit_file
    from gridtui.api.job import Job
    from gridtui.api.status import JobStatus
    from gridtui.errors import GridtuiError, WaitTimeoutError
else:
    _MODULES_BY_NAME = {
        **dict.fromkeys(["get_job", "list_jobs", "submit", "submit_file"], "gridtui.api.functions"),
        **dict.fromkeys(["GridtuiError", "WaitTimeoutError"], "gridtui.errors"),
        "Job": "gridtui.api.job",
        "JobStatus": "gridtui.api.status",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES_BY_NAME:
            raise AttributeError(f"module 'gridtui' has no attribute '{name}'")
        return getattr(importlib.import_module(_MODULES_BY_NAME[name]), name)

    def __dir__() -> list:
        return __all__
