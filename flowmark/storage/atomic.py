"""Writing the file that a user asked for: whole or not at all, and never over what must be kept."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

from flowmark.errors import FlowMarkError, InputError
from flowmark.storage.attributes import Attributes
from flowmark.storage.files import check_output, errors_naming
from flowmark.storage.listing import IRREGULAR, MISSING, state_of
from flowmark.storage.location import FileName, Location
from flowmark.storage.scratch import remove_abandoned_drafts


@contextmanager
def atomic_output(
    sources: FileName | Iterable[FileName],
    destination: FileName,
    *,
    overwrite: bool,
    attributes: Attributes | None = None,
) -> Iterator[Path]:
    """Yield a hidden draft, which takes the name `destination` if the block ends without an exception."""
    inputs = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    target = Location.parse(destination)
    taken = InputError(f"{destination} already exists; choose another name, or ask to overwrite it")
    with ExitStack() as stack:
        try:
            check_output(destination, inputs)
            if _exists(target, destination) and not overwrite:
                raise taken
            if target.is_local:
                remove_abandoned_drafts(Path(target.path).parent)
            draft = stack.enter_context(target.draft(PurePosixPath(str(destination)).name))
            draft.touch()
        except ConnectionError as error:
            raise FlowMarkError(f"could not write {destination}: {error}") from error
        except OSError as error:
            raise InputError(f"cannot write {destination}: {error.strerror}") from error
        with errors_naming(destination, instead_of=draft):
            yield draft
        check_output(destination, inputs)
        with write_errors_named(destination):
            try:
                target.publish(draft, attributes, overwrite=overwrite)
            except FileExistsError:
                raise taken from None


@contextmanager
def write_errors_named(destination: FileName) -> Iterator[None]:
    from av import FFmpegError

    try:
        yield
    except MemoryError:  # FFmpeg's is one of its errors too.
        raise
    except (OSError, FFmpegError) as error:
        raise FlowMarkError(f"could not write {destination}: {error.strerror or error}") from error


def _exists(target: Location, name: FileName) -> bool:
    if target.is_local and not Path(target.path).parent.is_dir():
        raise InputError(f"cannot write {name}: the folder {Path(str(name)).parent} does not exist")
    state = state_of(target) if target.is_local or target.key else IRREGULAR
    if state.problem and state != MISSING:
        raise InputError(f"{name} {state.problem}; give the name of the file to write")
    return state != MISSING
