import os
import random
import signal

import pytest
from hypothesis import settings

from tests.offline.guard import Guard

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# tf.Transform would otherwise switch `tf.keras` for every later test in the process.
os.environ.setdefault("TF_USE_LEGACY_KERAS", "0")
# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

_GUARD = Guard()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Both Keras libraries draw their initial weights' seeds from here, in fixtures too."""
    random.seed(0)


@pytest.fixture(autouse=True)
def guard():
    """Fails a test if it, its fixtures or their processes tried to leave loopback."""
    yield _GUARD
    if refusals := _GUARD.refusals():
        pytest.fail("Tried to leave loopback:\n" + "\n".join(sorted(set(refusals))))
