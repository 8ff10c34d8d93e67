"""The exceptions. Callers see the first two."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """A request that cannot be run. Raised before any rank starts."""


class CheckFailed(AssertionError):
    """A recommended recipe did not pass."""


class Unsupported(Exception):
    """Raised in a launch that this machine cannot carry. The check's verdict is `unsupported`."""


class ObserverError(BaseException):
    """A step could not be recorded. That is no fault of a script, which must not catch it."""


class NoRoom(ObserverError):
    """The disk cannot hold a script's record."""


def unknown(what: str, given: object, valid: Iterable[str]) -> UsageError:
    """The error for a name that is not one of `valid`."""
    names = list(valid)
    close = get_close_matches(str(given), names, n=1)
    guess = f" Did you mean {close[0]}?" if close else ""
    return UsageError(f"Unknown {what} {given!r}.{guess} Valid values: {', '.join(names)}.")
