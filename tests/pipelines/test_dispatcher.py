"""The order in which tasks are handed out, while workers die and speak late."""

from dataclasses import dataclass

import pytest

from flowmark.storage.location import Location
from pipelines.archive import dispatcher as dispatching
from pipelines.archive.dispatcher import MOST_DEATHS, Dispatcher, NoTask
from pipelines.archive.request import Request
from pipelines.archive.worker import MOST_SHARING, Outcome, Task
from pipelines.archive.worklist import Worklist, WorkResult

MARKED = WorkResult("marked")


@dataclass(frozen=True)
class Named(Task):
    name: str
    share = 0.25

    def run(self, worker):
        raise NotImplementedError


@pytest.fixture
def dispatch(tmp_path):
    with Worklist.temporary() as worklist:

        def start(*sizes):
            for size in sizes:
                (tmp_path / str(size)).write_bytes(bytes(size))
            worklist.fill(Request(Location.parse(tmp_path / str(size)), f"{at}.mp4") for at, size in enumerate(sizes))
            worklist.commit()
            return Dispatcher(worklist.path)

        yield start


def cut_into(dispatcher, *names):
    serial, task = dispatcher.take(0)
    parts = tuple(Named(task.files, name) for name in names)
    dispatcher.finish(0, serial, Outcome(then=parts, after=(Named(task.files, "join"),)))
    return task.files[0]


def test_parts_come_before_other_files_and_the_join_after_them_all(dispatch):
    dispatcher = dispatch(5, 400)
    file = cut_into(dispatcher, "a", "b")
    (first, a), (second, b), (_, other) = map(dispatcher.take, range(3))
    assert (file.size, a.name, b.name, other.files[0].size) == (400, "a", "b", 5)

    dispatcher.finish(0, first, Outcome(frames=7))
    assert dispatcher.take(0) is NoTask.YET
    assert (dispatcher.progress().bytes_done, dispatcher.progress().frames) == (100, 7)
    dispatcher.finish(1, second, Outcome())
    serial, join = dispatcher.take(0)
    dispatcher.finish(0, serial, Outcome({file.number: MARKED}))
    assert (join.name, dispatcher.progress().finished) == ("join", ((file, MARKED),))


def test_a_failed_part_ends_its_file_once_and_drops_the_rest(dispatch):
    dispatcher = dispatch(9)
    file = cut_into(dispatcher, "a", "b", "c")
    for slot, (serial, _) in enumerate([dispatcher.take(0), dispatcher.take(1)]):
        dispatcher.finish(slot, serial, Outcome({file.number: WorkResult("failed", "broken")}))
    assert (dispatcher.take(0), dispatcher.progress().done, dispatcher.progress().failed) == (NoTask.LEFT, 1, 1)


def test_copies_of_one_source_begin_together(dispatch):
    dispatcher = dispatch(*[7, 8] * (MOST_SHARING + 1))
    groups = [[file.size for file in dispatcher.take(slot)[1].files] for slot in range(4)]
    assert groups == [[8] * MOST_SHARING, [8], [7] * MOST_SHARING, [7]]


def test_dying_workers_never_fail_a_file(dispatch):
    dispatcher = dispatch(9, 5)
    assert [dispatcher.take(0)[1].files[0].size for _ in range(MOST_DEATHS)] == [9] * MOST_DEATHS
    serial, task = dispatcher.take(0)
    dispatcher.finish(0, serial, Outcome({task.files[0].number: MARKED}))
    progress = dispatcher.progress()
    assert (task.files[0].size, progress.done, progress.failed, dispatcher.take(0)) == (5, 1, 0, NoTask.LEFT)
    assert "can be run again" in (stopped := str(dispatcher.close())) and "/9, which was left unfinished" in stopped


def test_an_idle_worker_takes_over_from_a_silent_one_whose_late_answer_is_ignored(dispatch, monkeypatch):
    dispatcher = dispatch(9)
    serial, task = dispatcher.take(0)
    assert dispatcher.take(1) is NoTask.YET
    monkeypatch.setattr(dispatching, "SILENT_SECONDS", -1)
    assert dispatcher.take(1) == (serial, task)
    dispatcher.finish(0, serial, Outcome({task.files[0].number: WorkResult("failed")}))
    dispatcher.finish(1, serial, Outcome({task.files[0].number: MARKED}))
    assert (dispatcher.progress().done, dispatcher.progress().failed) == (1, 0)
