"""Showing text that came from a user's job."""

import re

# Control characters other than tab and newline, and the surrogates with which Python represents
# the bytes of a file name that is not UTF-8.
_NOT_PRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape each character that a terminal would act on, or that UTF-8 cannot encode."""
    return _NOT_PRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
