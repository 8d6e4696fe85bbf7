"""Remove the credentials in URLs from messages and logs."""

import logging
import re

# The userinfo, whose password may contain a slash, and the query of a signed URL.
_USERINFO = re.compile(r"(?<=://)(?:[^/\s]*@|[^/:\s]*:(?![0-9]+/|:)[^@\s]*@)")
_QUERY = re.compile(r"(https?://[^?\s]*)\?(?:(?!::)[^\s'\"]|'(?=[\w%&=]))*", re.IGNORECASE)


def hide_credentials(text: str) -> str:
    """Remove the user, the password and the query from every URL in `text`."""
    return _QUERY.sub(r"\1", _USERINFO.sub("", text))


def hide_password(text: str, address: str) -> str:
    """Mask the password of `address` in `text`, since URL parsers quote it alone as an invalid port."""
    for userinfo in _USERINFO.findall(address):
        text = text.replace(userinfo.rstrip("@").partition(":")[2].partition("/")[0] or userinfo, "...")
    return text


def redact_fsspec_logs() -> None:
    """Filter the loggers to which fsspec writes complete URLs. Repeated calls add no further filter."""
    for name in ("fsspec", "fsspec.http"):
        logging.getLogger(name).addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    traceback = f"\n{logging.Formatter().formatException(record.exc_info)}" if record.exc_info else ""
    record.msg, record.args, record.exc_info = hide_credentials(record.getMessage() + traceback), (), None
    return True
