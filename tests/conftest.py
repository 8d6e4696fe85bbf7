import re

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.servers"]

settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--fail-on-skip", metavar="REGEX", help="fail a skipped test if REGEX matches '<node id>: <reason>'"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from gpu_birch.host.devices import diagnose_gpu

        if reason := diagnose_gpu(0):
            # Under `-m gpu`, a run in which every test is skipped must not exit with status 0.
            (pytest.fail if item.config.option.markexpr == "gpu" else pytest.skip)(reason)


def fail_forbidden_skip(report, config):
    """Convert `report` to a failure if it is a skip that matches --fail-on-skip."""
    pattern = config.getoption("--fail-on-skip")
    if pattern and report.skipped and not hasattr(report, "wasxfail"):
        description = f"{report.nodeid}: {report.longrepr[2]}"
        if re.search(pattern, description):
            report.outcome, report.longrepr = "failed", f"--fail-on-skip matches {description}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_forbidden_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_forbidden_skip((yield), collector.config)
