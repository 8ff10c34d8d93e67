"""The package's exceptions. Only UsageError and CheckFailed reach a caller."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UsageError(ValueError):
    """The request cannot be run. This is raised before any rank starts."""


class CheckFailed(AssertionError):
    """A recommended recipe did not pass."""


class Unsupported(Exception):
    """This machine cannot run the launch, so the check's verdict is `unsupported`."""


class UnsuitableModel(Exception):
    """A recipe cannot divide or adapt this model, so the check's verdict is `unsupported`."""


class ObserverError(BaseException):
    """A step could not be recorded.

    The script is not at fault. This is a BaseException so that the script's `except Exception` does
    not catch it.
    """


class NoRoom(ObserverError):
    """The disk cannot hold a script's record."""


@contextmanager
def observing() -> Iterator[None]:
    """Mark an exception as coming from the recorder, so that the script is not blamed for it."""
    try:
        yield
    except OSError as error:
        kind = NoRoom if error.errno in (errno.ENOSPC, errno.EDQUOT) else ObserverError
        raise kind(f"{type(error).__name__}: {error}.") from error
    except Exception as error:
        raise ObserverError(f"{type(error).__name__}: {error}") from error


def unknown(what: str, given: object, valid: Iterable[str]) -> UsageError:
    """Return the error for a name that is not in `valid`, suggesting the closest one."""
    names = list(valid)
    close = get_close_matches(str(given), names, n=1)
    guess = f" Did you mean {close[0]}?" if close else ""
    return UsageError(f"Unknown {what} {given!r}.{guess} Valid values: {', '.join(names)}.")
