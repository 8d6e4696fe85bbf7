"""Errors of the readers, and formatting of their messages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

_MAX_LISTED_NAMES = 8


class InputError(ValueError):
    """An input cannot be read with the given options. The message names the file and the cause."""


@contextmanager
def wrap_input_errors(file: str, format_name: str) -> Iterator[None]:
    """Convert any error that the library of `format_name` raises on `file` to an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"{file}: {error.strerror}") from error
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"{file} is truncated, corrupt or not {format_name}: {cause}") from error


def import_optional_library(package: str, extra: str, file: str) -> ModuleType:
    """Import `package`, or raise an `InputError` that names `file` and the `extra` to install."""
    try:
        return import_module(package)
    except ImportError:
        raise InputError(f"reading {file} requires {package}: pip install 'gpu_birch[{extra}]'") from None


def make_encoding_error(file: str) -> InputError:
    return InputError(f"{file} is not UTF-8 text: specify its encoding, as in --encoding cp1252")


def make_pickle_error(file: str) -> InputError:
    return InputError(
        f"{file} was saved by PyTorch or pickle, and opening such a file can run code: "
        "save the rows as .safetensors or .npy, or load them in Python and pass them to fit"
    )


def format_names(names: Sequence[str]) -> str:
    """Format the first `_MAX_LISTED_NAMES` of `names` for a message."""
    quoted_names = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
    return (
        quoted_names
        if len(names) <= _MAX_LISTED_NAMES
        else f"{quoted_names} and {len(names) - _MAX_LISTED_NAMES:,} more"
    )


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun` in the singular or plural."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
