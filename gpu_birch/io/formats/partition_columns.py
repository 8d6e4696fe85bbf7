"""The columns that Hive and Delta tables store in directory names, such as year=2020/."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from urllib.parse import unquote

import numpy as np

from gpu_birch.io.errors import InputError, format_names
from gpu_birch.io.formats.reader import Block, Cursor, Reader
from gpu_birch.io.sources.source import Source
from gpu_birch.io.tables.columns import Column, Kind, get_column_names
from gpu_birch.io.tables.selection import Selection

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")


def parse_partition_values(source: Source) -> dict[str, str | None]:
    """Parse the key=value directories that directly enclose `source`, outermost first."""
    directories = source.path.absolute().parents if source.path else []
    pairs = (unquote(directory.name).split("=", 1) for directory in directories)
    partitions = list(takewhile(lambda pair: len(pair) == 2, pairs))
    return {key: None if value == _NULL_VALUE else value for key, value in reversed(partitions)}


def find_varying_partition_keys(sources: Sequence[Source]) -> set[str]:
    """Return the keys whose value differs between `sources`. Only these are features by default."""
    distinct_items = {item for source in sources for item in parse_partition_values(source).items()}
    return {key for key, _ in distinct_items - dict(distinct_items).items()}


def add_partition_columns(reader: Reader, varying_keys: Collection[str]) -> Reader:
    values = parse_partition_values(reader.request.source) if reader.schema.named else {}
    values = {key: value for key, value in values.items() if not reader.schema.get_column(key)}
    return _PartitionReader(reader, values, varying_keys) if values else reader


class _PartitionReader(Reader):
    """Appends one constant column per partition key. Passthrough values are strings."""

    def __init__(self, reader: Reader, values: dict[str, str | None], varying_keys: Collection[str]) -> None:
        self.reader, self.request, self.values = reader, reader.request, values
        self.n_rows, self.notices = reader.n_rows, reader.notices
        self.numbers = {
            key: float(value) for key, value in values.items() if value and _NUMBER.fullmatch(value)
        }
        self.schema = replace(reader.schema, columns=list(reader.schema.columns))
        for position, key in enumerate(values, len(self.schema.columns)):
            kind = Kind.NUMBER if key in self.numbers else Kind.TEXT
            self.schema.columns.append(Column(key, position, kind if key in varying_keys else Kind.CONSTANT))

    def _select_stored_columns(self, selection: Selection) -> Selection:
        def is_stored(column: Column) -> bool:
            return column.name not in self.values

        return replace(
            selection,
            features=list(filter(is_stored, selection.features)),
            weight=selection.weight if selection.weight and is_stored(selection.weight) else None,
            excluded_columns=list(filter(is_stored, selection.excluded_columns)),
            other_columns=list(filter(is_stored, selection.other_columns)),
            passthrough_columns={
                name: column for name, column in selection.passthrough_columns.items() if is_stored(column)
            },
        )

    def prepare_selection(self, selection: Selection) -> None:
        if not (stored := self._select_stored_columns(selection)).features:
            raise InputError(
                f"{self.request.name}: expected a feature besides the partition columns, got only "
                f"{format_names(get_column_names(selection.features))}"
            )
        self.reader.prepare_selection(stored)

    def get_progress(self) -> float:
        return self.reader.get_progress()

    def read_blocks(self, selection: Selection, start: Cursor) -> Iterator[Block]:
        import pyarrow as pa  # Deferred, so that reading an array does not import pyarrow.

        features = [column for column in selection.features if column.name in self.values]
        indices = [selection.slices[column].start - count for count, column in enumerate(features)]
        feature_values = [self.numbers.get(column.name, np.nan) for column in features]
        for block in self.reader.read_blocks(self._select_stored_columns(selection), start):
            texts = {
                key: pa.repeat(pa.scalar(value, pa.string()), len(block.X))
                for key, value in self.values.items()
            }
            if features:
                block.X = np.insert(block.X.astype(np.float64), indices, feature_values, axis=1)
            if selection.weight and selection.weight.name in self.values:
                block.weights = np.full(len(block.X), self.numbers.get(selection.weight.name, np.nan))
            if selection.passthrough_columns:
                arrays = {
                    name: texts[name] if name in texts else block.passthrough_table[name]
                    for name in selection.passthrough_columns
                }
                block.passthrough_table = pa.table(arrays)
            block.other_values |= {
                name: texts[name] for name in get_column_names(selection.other_columns) if name in texts
            }
            block.explain_value = partial(self._explain_value, block.explain_value)
            yield block

    def _explain_value(
        self, explain_stored: Callable[..., str | None], index: int, column: Column
    ) -> str | None:
        if column.name in self.values:
            return f"the partition value is {self.values[column.name]!r}, expected a number"
        return explain_stored(index, column)
