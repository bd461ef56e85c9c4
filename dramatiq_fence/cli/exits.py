"""The ways in which a command ends other than well. Python and click use 1 for whatever is unforeseen."""

from __future__ import annotations

import re

import click

FINDINGS = 6
#: Some of the jobs that filters chose were refused, and others were not.
IN_PART = 7


def escaped(text: object) -> str:
    """On one line, with nothing that a terminal would act on."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def cause(error: BaseException) -> str:
    """An application's or a driver's error, which may quote a URL."""
    return re.sub(r"(://[^\s:/]*:)\S*@|(password=)[^\s&]+", _hide, f"{type(error).__name__}: {error}")


def _hide(match: re.Match[str]) -> str:
    return f"{match[1]}***@" if match[1] else f"{match[2]}***"


class Failure(click.ClickException):
    def format_message(self) -> str:
        return escaped(self.message)


class BadApp(Failure):
    exit_code = 2  # As click's own errors of usage.


class Ambiguous(Failure):
    exit_code = 2


class NotFound(Failure):
    exit_code = 3


class Refused(Failure):
    exit_code = 4


class Unavailable(Failure):
    exit_code = 5
