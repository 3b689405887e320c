"""Live usage of a subjob in a batch job."""

import pytest

from tests.support.engine_patch import patch_engine
from tests.support.live_usage import assert_status_shows_usage

SHORT_INTERVAL_PATCH = """
from gridtui.engine.monitoring import sampler
sampler._BATCH_INTERVAL_SECONDS = 0
"""


@pytest.mark.xdist_group("slurm")
def test_status_and_why_show_the_usage_of_a_slurm_subjob(slurm_env):
    patch_engine(slurm_env, SHORT_INTERVAL_PATCH)
    assert_status_shows_usage(slurm_env)
