"""Offers the command's options and cases to pytest."""

import math

import pytest

from benchmarks import options
from benchmarks.run.session import Session

_SESSION = pytest.StashKey[Session]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("sdc_fast benchmarks")
    group.addoption("--size", choices=options.SIZES, default="quick")
    options.add_options(group.addoption)


def pytest_configure(config: pytest.Config) -> None:
    try:
        config.stash[_SESSION] = Session(config.option, math.inf)
    except (OSError, ValueError) as error:
        raise pytest.UsageError(error) from None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "benchmark_session" in metafunc.fixturenames:
        metafunc.parametrize("case", metafunc.config.stash[_SESSION].cases, ids=str)


@pytest.fixture
def benchmark_session(pytestconfig: pytest.Config) -> Session:
    return pytestconfig.stash[_SESSION]
