"""What video code needs of a file, so that one too large for the disk can stay in object storage. A Path has it all."""

from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class Openable(Protocol):
    def open(self, mode: Any, /) -> Any:
        """A seekable binary file with a position of its own. FFmpeg does not close those that it is given."""


class Draft(Openable, Protocol):
    """It can be written too, and what is written can be read at once through its other open files."""

    def unlink(self) -> None: ...
