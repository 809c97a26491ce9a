import errno
import os
import signal
import traceback
from contextlib import closing

import pytest

from flowmark.errors import InputError
from pipelines.isolation import BugError, Isolated, KilledError


class Faulty:
    def __init__(self, report):
        pass

    def fail(self, error):
        raise error

    def divide(self):
        return 1 / 0

    def unsendable(self):
        return lambda: None

    def be_killed(self):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def child():
    with closing(Isolated(Faulty, stall_seconds=120, on_report=print)) as child:
        yield child


@pytest.mark.parametrize("error", [InputError("bad"), OSError(errno.ENOSPC, "full"), MemoryError("none left")])
def test_expected_errors_keep_their_type(child, error):
    with pytest.raises(type(error)) as raised:
        child.call("fail", error)
    assert (type(raised.value), str(raised.value)) == (type(error), str(error))


def test_a_bug_keeps_its_traceback(child):
    with pytest.raises(BugError, match="ZeroDivisionError") as raised:
        child.call("divide")
    assert "return 1 / 0" in "".join(traceback.format_exception(raised.value))
    with pytest.raises(BugError):
        child.call("unsendable")


@pytest.mark.slow
def test_a_kill_is_put_down_to_memory(child):
    with pytest.raises(KilledError, match="lack of memory"):
        child.call("be_killed")
