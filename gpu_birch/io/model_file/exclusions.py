"""Format the counts of skipped rows and the list of excluded columns."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gpu_birch.io.errors import format_count, format_names
from gpu_birch.io.sources.fingerprints import get_notes_key

_MAX_LISTED_CAUSES = 5
_REASONS_BY_KIND = {"number": "beside a list column"}


def format_exclusions(notes: Mapping[str, Any]) -> list[str]:
    """Return one sentence each on the skipped rows and the excluded columns recorded in `notes`."""
    with suppress(TypeError, ValueError):  # `notes` is user-writable, so it may be malformed.
        skipped = format_skipped_rows(sum_counts_by_cause(notes.get(get_notes_key("skipped"), [])))
        excluded = format_excluded_columns(dict(notes.get(get_notes_key("left_out"), [])))
        return [f"{verb} {text}." for verb, text in [("Skipped", skipped), ("Excluded", excluded)] if text]
    return []


def sum_counts_by_cause(counts: list[tuple[str, int]]) -> Counter[str]:
    """Sum the counts by cause. A merged model can list a cause more than once."""
    total: Counter[str] = Counter()
    for cause, count in counts:
        total[str(cause)] += count
    return total


def format_excluded_columns(column_kinds: Mapping[str, str]) -> str:
    groups: dict[str, list[str]] = {}
    for name, kind in column_kinds.items():
        groups.setdefault(kind, []).append(name)
    return "; ".join(
        f"{format_names(names)} ({_REASONS_BY_KIND.get(kind, kind)})" for kind, names in groups.items()
    )


def format_skipped_rows(invalid: Mapping[str, int], blank_lines: int = 0) -> str:
    """Format `invalid`, which maps a column name, or another cause in parentheses, to a row count."""
    ranked = Counter(invalid).most_common()
    causes = [
        f"{count:,} {name.strip('()')}" if name.startswith("(") else f"{count:,} for {name!r}"
        for name, count in ranked[:_MAX_LISTED_CAUSES]
    ]
    if remaining_count := sum(count for _, count in ranked[_MAX_LISTED_CAUSES:]):
        causes.append(f"{remaining_count:,} for other columns")
    parts = [f"{format_count(sum(invalid.values()), 'invalid row')} ({', '.join(causes)})"] if ranked else []
    if blank_lines:
        parts.append(format_count(blank_lines, "blank or comment line"))
    return ", ".join(parts)
