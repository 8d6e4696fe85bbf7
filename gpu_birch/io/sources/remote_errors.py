"""Translate the errors of remote file systems, and retry the transient ones."""

import errno
import re
import time
from collections.abc import Callable

from gpu_birch.io.sources.credentials import hide_credentials, hide_password

_RETRY_DELAY_SECONDS = (0.1, 1, 4, 15)
_TRANSIENT_CLIENT_STATUSES = (408, 425, 429)
# Matched against class names, since the client libraries are optional and share no base class.
_NETWORK_ERROR_NAME = re.compile("OSError|ClientError|Connection|Timeout|IncompleteRead|EOFError")


class VersionMismatchError(Exception):
    """A remote file's size or version differs from the one that was listed."""


def translate_error(error: BaseException, address: str, display_name: str) -> OSError:
    """Return an `OSError` for `error` that contains none of the credentials in `address`.

    Its errno is EIO if and only if a retry may succeed.
    """
    status = getattr(error, "status", None)
    message = hide_password(hide_credentials(str(error) or type(error).__name__), address)
    if isinstance(error, FileNotFoundError) or status == 404:
        code, message = errno.ENOENT, "no such file or directory"
    elif isinstance(error, VersionMismatchError):
        code, message = errno.ESTALE, f"the file changed while it was being read ({message})"
    elif isinstance(error, OSError) and error.errno == errno.ESTALE:  # Raised by the enclosing archive.
        code, message = errno.ESTALE, str(error.strerror)
    elif isinstance(error, PermissionError) or status in (401, 403):
        code = errno.EACCES
    else:
        code = errno.EIO if _is_transient(error) else errno.EINVAL
    return OSError(code, " ".join(message.split()), display_name)


def _is_transient(error: BaseException) -> bool:
    if isinstance(status := getattr(error, "status", None), int):
        return status >= 500 or status in _TRANSIENT_CLIENT_STATUSES
    if isinstance(error, ValueError) or getattr(error, "errno", None) == errno.EINVAL:
        return False
    return any(_NETWORK_ERROR_NAME.search(base.__name__) for base in type(error).__mro__)


def retry_transient_errors[T](operation: Callable[[], T]) -> T:
    """Call `operation`, and call it again after each delay while it raises an `OSError` with errno EIO."""
    for delay in _RETRY_DELAY_SECONDS:
        try:
            return operation()
        except OSError as error:
            if error.errno != errno.EIO:
                raise
        time.sleep(delay)
    return operation()
