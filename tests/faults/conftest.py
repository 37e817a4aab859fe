"""How much is run, and from which seed."""

import random

import pytest


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="a few rounds of each fault")
    parser.addoption("--seed", type=int, default=1)


@pytest.fixture(scope="session")
def quick(request):
    return request.config.getoption("--quick")


@pytest.fixture
def rng(request):
    """Each test has its own, so one can be run again alone."""
    return random.Random(f"{request.config.getoption('--seed')} {request.node.name}")
