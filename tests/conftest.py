import signal
import zlib

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

import adjudge  # noqa: E402
from tests.decisions.helpers import wordwise_laya  # noqa: E402
from tests.support.checkpoints import random_laya  # noqa: E402
from tests.support.standins import standin  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, metavar="N", help="treat every test as if it were marked sampled(N)")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leaves repetitions to `make verify`. Under xdist, a file's tests share one worker, and so its servers."""
    kept = set()
    for item in items:
        marker = item.get_closest_marker("sampled")
        one_in = marker.args[0] if marker else config.getoption("--sample")
        if not one_in or item.get_closest_marker("verify"):
            continue
        test = item.nodeid.partition("[")[0]
        if test in kept and zlib.crc32(item.name.encode()) % one_in:
            item.add_marker(pytest.mark.verify)
        kept.add(test)
    if hasattr(config, "workerinput"):
        for item in items:
            if not item.get_closest_marker("xdist_group"):
                item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))


@pytest.fixture(scope="session")
def tiny():
    """The folder of the tiny stand-in, which has recorded official results. Shared: copy it before changing it."""
    return standin("tiny")


@pytest.fixture(scope="session")
def tiny_model(tiny):
    with adjudge.load(tiny, device="cpu") as model:
        yield model


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The folder of a random checkpoint that needs no download and loads in milliseconds. Shared too."""
    return random_laya(tmp_path_factory.mktemp("checkpoints") / "small")


@pytest.fixture(scope="session")
def model(small):
    """Unrounded, so that equal answers mean equal rows."""
    with adjudge.load(small, device="cpu", decimals=17) as model:
        yield model


@pytest.fixture(scope="session")
def wordwise(tmp_path_factory):
    """A model whose tokenizer has a token for each word, so that tokens can be counted by hand."""
    with adjudge.load(wordwise_laya(tmp_path_factory.mktemp("wordwise")), device="cpu", decimals=17) as model:
        yield model
