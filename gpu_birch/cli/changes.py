"""Text output of a comparison, for `diff` and `fit --update`."""

from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from gpu_birch.coreset.changes import ChangeTable

_HEADINGS = {
    "status": "status",
    "label": "label",
    "previous_label": "previous",
    "previous_share": "share before",
    "share": "share now",
    "added_share": "of added rows",
    "shift": "shift",
    "keywords": "keywords",
}


def print_changed_clusters(table: "ChangeTable", max_count: int | None = None) -> None:
    """Print up to `max_count` clusters of `table` that are not stable, omitting empty columns."""
    records = [record for record in table.to_records() if record["status"] != "stable"]
    shown = records[:max_count]
    columns = []
    for name, heading in _HEADINGS.items():
        if any(record.get(name) is not None for record in shown):
            cells = [heading, *(_format_cell(name, record[name]) for record in shown)]
            align = str.ljust if name in ("status", "keywords") else str.rjust
            width = max(map(len, cells))
            columns.append([align(cell, width) for cell in cells])
    for cells_in_line in zip(*columns, strict=True):
        click.echo(f"  {'  '.join(cells_in_line)}".rstrip())
    if len(records) > len(shown):
        click.echo(f"  and {len(records) - len(shown):,} more, which --json lists")


def _format_cell(name: str, value: Any) -> str:
    from gpu_birch.coreset.formatting import format_percent

    if value is None:
        return "-"
    return (
        format_percent(value) if name.endswith("share") else f"{value:.2f}" if name == "shift" else str(value)
    )
