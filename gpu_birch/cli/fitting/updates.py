"""Determine which rows of the inputs of `fit --update` the model already contains."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import click

from gpu_birch.cli.notes import Format1File, InputRecord
from gpu_birch.cli.saved_model import SavedModel
from gpu_birch.io.chunks.dataset import Dataset
from gpu_birch.io.errors import InputError
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.fingerprints import (
    ALL_ROWS,
    PIPE_FINGERPRINT,
    compute_file_fingerprint,
    hash_values,
)
from gpu_birch.io.sources.source import Source

_MAX_PARALLEL_REQUESTS = 16
_PROBE_BYTES = 1 << 20  # Reading the first row usually determines that a file is new.
_MAX_HEADER_BYTES = 1 << 16


def compute_fingerprints(sources: list[Source], array_name: str | None) -> list[str]:
    compute = partial(_compute_fingerprint, array_name=array_name)
    if all(source.local_path or source.is_pipe for source in sources):
        return list(map(compute, sources))
    with ThreadPoolExecutor(_MAX_PARALLEL_REQUESTS) as pool:
        return list(pool.map(compute, sources))


def _compute_fingerprint(source: Source, array_name: str | None) -> str:
    if source.path is None or source.is_pipe:
        return PIPE_FINGERPRINT
    size = source.size
    return compute_file_fingerprint(
        str(source.path.resolve()), size, source.version, source.compute_head_tail_checksum(size), array_name
    )


def create_overlap_error(input_name: str, row_count: int | None) -> click.ClickException:
    return click.ClickException(
        f"{f'about {row_count:,}' if row_count else 'some'} rows of {input_name} equal rows that the model "
        "has already read, and would be counted twice: pass only the new rows, or add --allow-repeats"
    )


def count_ingested_rows(
    sources: list[Source],
    fingerprints: list[str],
    saved: SavedModel,
    options: ReadOptions,
    allow_repeats: bool,
) -> list[int]:
    """Return, for each source, the number of its leading rows that the model contains, or ALL_ROWS."""
    known_fingerprints, format_1 = (
        set(saved.record.file_fingerprints),
        _Format1Index(saved.record.format_1_files),
    )
    unchanged_mask = [
        fingerprint in known_fingerprints or format_1.has_file(source)
        for source, fingerprint in zip(sources, fingerprints, strict=True)
    ]
    if not allow_repeats:
        format_1.reject_modified_files(sources, unchanged_mask)
    options = replace(options, chunk_bytes=min(options.chunk_bytes, _PROBE_BYTES))

    def match_content(source: Source) -> int:
        if source.is_pipe:
            return 0
        try:
            dataset = Dataset([source], options, model=saved.features, hash_rows=True)
        except InputError:  # The file is empty, or the error recurs when all inputs are opened.
            return 0
        with dataset, dataset.prefetch_chunks() as chunks:
            hashed_rows = filter(None, (chunk.hashed_rows for chunk in chunks))
            count, is_all = saved.model.provenance_.count_ingested_rows(
                hashed_rows, same_path_only=allow_repeats
            )
        return ALL_ROWS if is_all else count

    return [
        ALL_ROWS if is_unchanged else match_content(source)
        for source, is_unchanged in zip(sources, unchanged_mask, strict=True)
    ]


def check_weight_column(record: InputRecord, dataset: Dataset) -> None:
    """Raise if an update would silently ignore a column that earlier runs used as weights."""
    schema, options = dataset.first_selection.schema, dataset.options
    if options.weight_column is not None:
        return
    for name in record.weight_columns:
        column = schema.get_column(name)
        is_present = column and column not in schema.resolve_columns(options.exclude, "--exclude")
        if is_present or name in dataset.excluded_column_kinds:
            raise click.ClickException(
                f"the model was fitted with --weight-column {name}: repeat that option, or pass "
                f"--exclude {name} to give the new rows weight 1"
            )


class _Format1Index:
    """The inputs of a format 1 model. Without row hashes, a modified file can only be rejected."""

    def __init__(self, files: list[Format1File]) -> None:
        self._files = files
        self._signatures = {(file.size, file.version, file.checksum) for file in files}

    def has_file(self, source: Source) -> bool:
        if not self._files or source.is_pipe:
            return False
        return (
            source.size,
            source.version,
            source.compute_head_tail_checksum(source.size),
        ) in self._signatures

    def reject_modified_files(self, sources: list[Source], unchanged_mask: list[bool]) -> None:
        if not self._files:
            return
        pairs = list(zip(sources, unchanged_mask, strict=True))
        present = {(source.size, source.version) for source, is_unchanged in pairs if is_unchanged}
        path_hashes, sizes = {file.path_hash for file in self._files}, {file.size for file in self._files}
        contents = {(file.size, file.checksum) for file in self._files}
        missing_sizes_by_name: dict[str, set[int]] = {}
        for file in self._files:
            if (file.size, file.version) not in present:
                missing_sizes_by_name.setdefault(file.name_hash, set()).add(file.size)
        for source, is_unchanged in pairs:
            if is_unchanged or source.path is None or source.is_pipe:
                continue
            path, size = source.path.resolve(), source.size
            # The source may be a copy of any recorded file, or a recorded file of the same name with appended
            # rows.
            lengths = {
                length for length in missing_sizes_by_name.get(hash_values(path.name), ()) if length < size
            }
            if size in sizes:
                lengths.add(size)
            if hash_values(str(path)) in path_hashes or any(
                (length, source.compute_head_tail_checksum(length)) in contents
                and not _is_header_only(source, length)
                for length in lengths
            ):
                raise create_overlap_error(source.name, None)


def _is_header_only(source: Source, length: int) -> bool:
    """Return whether the first `length` bytes have no data row. An empty shard is a prefix of any shard."""
    if source.format != "text" or length > _MAX_HEADER_BYTES:
        return False
    with source.open() as file:
        return len(file.read(length).splitlines()) <= 1
