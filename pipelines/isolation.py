"""An object in a child process, so that a decoder that crashes or hangs costs one call and not the caller."""

import math
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import numpy as np

from flowmark.errors import FlowMarkError
from flowmark.model.runtime import Decoded, Model

_START_SECONDS = 600
_REPORT_SECONDS = 1.0
Report = Callable[..., None]


class StartError(Exception):
    """The object cannot be made. That is no fault of the file in hand."""


class CrashError(FlowMarkError):
    """The child died during a call."""


class KilledError(CrashError):
    """The child got SIGKILL, which is how the kernel frees memory."""


class BugError(FlowMarkError):
    """Our own code failed in the child. The child's traceback is a note of this error, and so prints with it."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.add_note(trace)


class StallError(FlowMarkError):
    """The child fell silent during a call, and was killed."""


class ReportingModel(Model):
    """Shows that a reader is alive. Reading has no call for each frame, but it keeps asking the decoder network."""

    def __init__(self, folder: Path, device: str, on_decode: Report) -> None:
        super().__init__(folder, device)
        self._on_decode = on_decode

    def decode(self, grids: np.ndarray) -> Decoded:
        self._on_decode()
        return super().decode(grids)


class Isolated:
    """Makes `build(report, *arguments)` in a child, when first needed and after each crash.

    The object shows that it is alive by calling `report`, whose arguments reach `on_report` about once a second. All
    that passes goes through a socket, never the command line or the environment.
    """

    def __init__(
        self,
        build: Callable[..., object],
        *arguments: object,
        stall_seconds: float,
        on_report: Report,
        environment: dict[str, str] | None = None,
    ) -> None:
        self._building = (build, arguments, stall_seconds)
        self._stall_seconds, self._on_report = stall_seconds, on_report
        self._environment = environment or {}
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._aborted = False

    def call(self, method: str, *arguments: object) -> Any:
        """A FlowMarkError, OSError or MemoryError comes through as itself, and any other as a BugError."""
        with suppress(CrashError):  # Once may be the doing of the kernel or an operator.
            return self._call(method, arguments)
        return self._call(method, arguments)

    def abort(self) -> None:
        """From another thread: end the call in progress, and any later one, with a CrashError."""
        self._aborted = True
        if child := self._child:
            child[0].kill()

    def close(self) -> None:
        if self._child:
            process, connection = self._child
            self._child = None
            connection.close()
            process.kill()
            process.wait()

    def _call(self, method: str, arguments: tuple[object, ...]) -> Any:
        if self._child is None and not self._aborted:
            self._start()
        if self._aborted:
            self.close()
            raise CrashError("The work was called off")
        return self._ask((method, arguments), self._stall_seconds)

    def _start(self) -> None:
        for tries_left in (1, 0):
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | self._environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
                )
            self._child = process, ours
            try:
                return self._ask(self._building, _START_SECONDS)
            except (FlowMarkError, OSError, MemoryError) as error:
                self.close()
                if self._aborted:
                    return
                if not tries_left:
                    raise StartError(f"A worker could not start: {error}") from error

    def _ask(self, question: object, stall_seconds: float) -> Any:
        try:
            kind, value = self._exchange(question, stall_seconds)
        except BaseException:
            self.close()
            raise
        if kind == "bug":
            raise BugError(*value)
        if kind == "error":
            raise value
        return value

    def _exchange(self, question: object, stall_seconds: float) -> tuple[str, Any]:
        assert self._child
        process, connection = self._child
        with suppress(ConnectionError):  # The child's death shows below.
            connection.send(question)
        deadline, latest = time.monotonic() + stall_seconds, ()
        while time.monotonic() < deadline or connection.poll():
            if not connection.poll(min(stall_seconds, 2 * _REPORT_SECONDS)):
                self._on_report(*latest)  # It may raise, to end a call that nobody waits for any more.
                continue
            try:
                kind, value = connection.recv()
            except (EOFError, OSError):
                code = process.wait()
                if code == -signal.SIGKILL:
                    raise KilledError("The system killed the worker, most likely for lack of memory") from None
                cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                raise CrashError(f"The decoder or encoder crashed ({cause})") from None
            if kind != "report":
                return kind, value
            self._on_report(*value)
            deadline, latest = time.monotonic() + stall_seconds, value
        raise StallError(f"The decoder or encoder hung: it made no progress for {stall_seconds:g} s")


def _serve(connection: Connection) -> None:
    build, arguments, stall_seconds = connection.recv()
    reported = 0.0

    def arm() -> None:
        # If the parent is gone, this ends a hang, even one that never lets Python run again.
        signal.alarm(math.ceil(2 * stall_seconds) + 1)

    def report(*values: object) -> None:
        nonlocal reported
        if time.monotonic() - reported > min(_REPORT_SECONDS, stall_seconds / 4):
            reported = time.monotonic()
            arm()
            connection.send(("report", values))

    try:
        target = build(report, *arguments)
    except Exception as error:
        return connection.send(_failure(error))
    connection.send(("result", None))
    while True:
        signal.alarm(0)
        method, arguments = connection.recv()
        arm()
        try:
            connection.send(("result", getattr(target, method)(*arguments)))
        except Exception as error:
            connection.send(_failure(error))


def _failure(error: Exception) -> tuple[str, object]:
    if isinstance(error, FlowMarkError | OSError | MemoryError):
        return "error", error
    return "bug", (f"A bug in FlowMark: {type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):  # The parent has gone, or is going.
        _serve(Connection(int(sys.argv[1])))
