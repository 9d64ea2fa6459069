import multiprocessing
import os
import sys
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# What Windows lacks, and a part of the id of each test that needs it.
# The others skip when they come to such a call.
NOT_ON_WINDOWS = {
    "fork": ["fork_and_spawn", "children_forked"],
    "ulimit, to imitate a full disk": ["a_full_disk"],
    "flock": ["a_file_system_without_locks"],
    "signals from one process to another": ["a_signal_leaves_a_snapshot"],
    "/proc": ["nets_that_are_dropped"],
    "permission bits": ["keeps_its_permissions"],
    "a way to change a file that is open or mapped": [
        "changed_value_makes_another_experiment[ample-map]",
        "changed_value_makes_another_experiment[small-map]",
        "not_again_while_unchanged[map]",
        *(f"before_a_new_row_is_used[{change}]" for change in ("replace", "remove", "map")),
        "same_time_keeps_its_own_log",
    ],
}


class Lacking(Exception):
    """Not pytest's own Skipped, since pytest tries to make a link for each `tmp_path`, and must catch this."""


def lacks(feature, *_, **__):
    raise Lacking(feature)


if sys.platform == "win32":
    os.mkfifo = partial(lacks, "named pipes among its files")
    os.symlink = partial(lacks, "symbolic links for ordinary users")
    get_context = multiprocessing.get_context
    multiprocessing.get_context = lambda method=None: lacks("fork") if method == "fork" else get_context(method)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(item):
        try:
            for feature, tests in NOT_ON_WINDOWS.items():
                if any(test in item.nodeid for test in tests):
                    lacks(feature)
            return (yield)
        except Lacking as feature:
            pytest.skip(f"Windows lacks {feature}")

    pytest_runtest_call = pytest_runtest_setup


@pytest.fixture
def public_data():
    """The folder of public data sets, which is not part of the repository."""
    folder = Path(os.environ.get("MINIDL_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the public data sets: set MINIDL_TEST_DATA to their folder")
    return folder
