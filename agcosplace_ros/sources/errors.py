"""Adding and removing the file name at the start of an error message."""

from collections.abc import Iterator
from contextlib import contextmanager

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.text import escape_control_characters


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Put `location` before the message of any `InputError`, keeping its type."""
    try:
        yield
    except InputError as error:
        error.args = (f"{location}: {error}",)
        raise


def describe_cause(error: InputError, location: object) -> str:
    """Return the message of `error` without its `location` prefix."""
    return str(error).removeprefix(escape_control_characters(f"{location}: "))
