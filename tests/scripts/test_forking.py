"""The fork that shares the name check's work."""

import os
import signal
import time

import pytest

from graft_tool.errors import GraftError
from graft_tool.forking import in_a_fork


def test_the_result_comes_from_another_process():
    with in_a_fork(os.getpid) as result:
        assert result() != os.getpid()


def test_its_error_is_raised_in_the_parent():
    with in_a_fork(lambda: 1 / 0) as result, pytest.raises(ZeroDivisionError):
        result()


def test_a_killed_child_is_an_error():
    with (
        in_a_fork(lambda: os.kill(os.getpid(), signal.SIGKILL)) as result,
        pytest.raises(GraftError, match="killed"),
    ):
        result()


def test_leaving_ends_the_child():
    began = time.monotonic()
    with in_a_fork(lambda: time.sleep(600)):
        pass
    assert time.monotonic() - began < 60
