"""Fingerprints by which a model's notes identify input files without revealing their paths."""

import hashlib

PIPE_FINGERPRINT = "-"
ALL_ROWS = -1  # A sentinel row count: the model contains every row of the input.


def get_notes_key(name: str) -> str:
    """Return the key of one of the command line's lists in a model's notes."""
    return f"cli_{name}"


def hash_values(*values: object) -> str:
    text = "\0".join(map(str, values))
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=12).hexdigest()


def compute_file_fingerprint(
    path: str, size: int, version: object, checksum: int, array_name: str | None
) -> str:
    """Return an identifier that changes when the file is modified, moved or copied."""
    return hash_values(path, size, version, checksum, array_name)
