"""The state that the command line stores in a model's notes, and the keys under which it is stored."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpu_birch.io.chunks.chunk import Position
from gpu_birch.io.model_file.exclusions import format_skipped_rows
from gpu_birch.io.tables.columns import Template


class Format1File(NamedTuple):
    """An input of a format 1 model, which recorded file metadata but no row hashes."""

    path_hash: str
    name_hash: str
    size: int
    version: str
    checksum: int


@dataclass
class FitRun:
    """The options and the progress of one `fit` command."""

    settings: dict[str, Any]  # Keyed by public option name.
    input_fingerprints: list[str]
    ingested_row_counts: list[int]  # The number of leading rows left to skip in each input, or ALL_ROWS.
    # The output's checksum at the start of the run: "" if it did not exist, None before format 3.
    output_checksum: str | None
    position: Position = Position()  # noqa: RUF009  # Its source index counts only inputs with new rows.
    row_count: int = 0
    skipped_by_column: dict[str, int] = field(default_factory=dict)
    blank_line_count: int = 0
    refine_pass_count: int = 0
    reading_seconds: float = 0.0
    total_seconds: float = 0.0
    is_finished: bool = False

    def add_skipped_counts(self, counts_by_column: Mapping[str, int]) -> None:
        self.skipped_by_column = dict(Counter(self.skipped_by_column) + Counter(counts_by_column))

    @property
    def skipped_row_count(self) -> int:
        return sum(self.skipped_by_column.values())

    @property
    def skipped_description(self) -> str:
        return format_skipped_rows(self.skipped_by_column, self.blank_line_count)


@dataclass
class InputRecord:
    """The inputs of all runs. Each field is a top-level list in the notes, which a merge concatenates."""

    file_fingerprints: list[str] = field(default_factory=list)  # Only of completely read files.
    format_1_files: list[Format1File] = field(default_factory=list)
    weight_columns: list[str] = field(default_factory=list)
    na_values: list[str] = field(default_factory=list)
    skipped_counts: list[tuple[str, int]] = field(default_factory=list)  # (cause, row count)
    excluded_columns: list[tuple[str, str]] = field(default_factory=list)  # (name, kind)


def encode_notes(features: Template, record: InputRecord, run: FitRun | None) -> dict[str, Any]:
    return {
        "cli": {
            "features": {
                "width": features.width,
                "names": features.names,
                "positions": features.positions,
                "n_columns": features.n_columns,
                "has_vector": features.has_vector,
            },
            "run": run and _encode_run(run),
        },
        "cli_files": record.file_fingerprints,
        "cli_format_1_files": [
            [file.path_hash, file.name_hash, file.size, file.version, file.checksum]
            for file in record.format_1_files
        ],
        "cli_weight_columns": record.weight_columns,
        "cli_na_values": record.na_values,
        "cli_skipped": record.skipped_counts,
        "cli_left_out": record.excluded_columns,
    }


def decode_notes(notes: dict[str, Any]) -> tuple[Template | None, InputRecord, FitRun | None]:
    """Invert `encode_notes`. A model that was fitted in Python has no features and no run.

    Malformed notes raise KeyError, TypeError or ValueError.
    """
    record = InputRecord(
        file_fingerprints=_get_list(notes, "cli_files", str),
        format_1_files=[
            Format1File(*entry) for entry in _get_tuples(notes, "cli_format_1_files", str, str, int, str, int)
        ],
        weight_columns=_get_list(notes, "cli_weight_columns", str),
        na_values=_get_list(notes, "cli_na_values", str),
        skipped_counts=_get_tuples(notes, "cli_skipped", str, int),
        excluded_columns=_get_tuples(notes, "cli_left_out", str, str),
    )
    if notes.get("cli") is None:
        return None, record, None
    command = _get_value(notes, "cli", dict)
    stored = _get_value(command, "features", dict)
    features = Template(
        width=_get_value(stored, "width", int),
        names=_get_list(stored, "names", str),
        positions=_get_list(stored, "positions", int),
        n_columns=_get_value(stored, "n_columns", int),
        has_vector=_get_value(stored, "has_vector", bool),
    )
    return features, record, None if command["run"] is None else _decode_run(_get_value(command, "run", dict))


def _encode_run(run: FitRun) -> dict[str, Any]:
    return {
        "settings": run.settings,
        "inputs": run.input_fingerprints,
        "known_rows": run.ingested_row_counts,
        "output_checksum": run.output_checksum,
        "position": [run.position.source, run.position.row, run.position.offset, run.position.checksum],
        "rows": run.row_count,
        "skipped_by_column": run.skipped_by_column,
        "empty_rows": run.blank_line_count,
        "refined": run.refine_pass_count,
        "reading_seconds": run.reading_seconds,
        "seconds": run.total_seconds,
        "finished": run.is_finished,
    }


def _decode_run(stored: dict[str, Any]) -> FitRun:
    source, row, offset, checksum = _get_list(stored, "position", int)
    skipped = _get_value(stored, "skipped_by_column", dict)
    return FitRun(
        settings=_get_value(stored, "settings", dict),
        input_fingerprints=_get_list(stored, "inputs", str),
        ingested_row_counts=_get_list(stored, "known_rows", int),
        output_checksum=_get_value(stored, "output_checksum", str | None),
        position=Position(source=source, row=row, offset=offset, checksum=checksum),
        row_count=_get_value(stored, "rows", int),
        skipped_by_column={name: _get_value(skipped, name, int) for name in skipped},
        blank_line_count=_get_value(stored, "empty_rows", int),
        refine_pass_count=_get_value(stored, "refined", int),
        reading_seconds=_get_value(stored, "reading_seconds", float),
        total_seconds=_get_value(stored, "seconds", float),
        is_finished=_get_value(stored, "finished", bool),
    )


def _check_type(key: str, value: Any, expected_type: Any) -> Any:
    if not isinstance(value, expected_type):
        expected_name = getattr(expected_type, "__name__", expected_type)
        raise TypeError(f"{key!r} has a value of type {type(value).__name__}, expected {expected_name}")
    return value


def _get_value(stored: dict[str, Any], key: str, expected_type: Any) -> Any:
    return _check_type(key, stored[key], expected_type)


def _get_list(stored: dict[str, Any], key: str, item_type: type) -> list[Any]:
    return [_check_type(key, item, item_type) for item in _check_type(key, stored.get(key, []), list)]


def _get_tuples(stored: dict[str, Any], key: str, *field_types: type) -> list[Any]:
    return [
        tuple(_check_type(key, *pair) for pair in zip(entry, field_types, strict=True))
        for entry in _get_list(stored, key, list)
    ]
