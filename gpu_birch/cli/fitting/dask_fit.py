"""Distribute the inputs of `fit` over a Dask cluster, or over this machine's GPUs."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from gpu_birch.cli.fitting.command import FitCommand
from gpu_birch.cli.notes import FitRun
from gpu_birch.io.chunks.chunk import Chunk, Position
from gpu_birch.io.chunks.dataset import Dataset
from gpu_birch.io.chunks.reading import iterate_batches
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.source import Source
from gpu_birch.io.tables.selection import Selection

# With fewer files per device, files are split into row ranges to balance the load.
_MIN_FILES_PER_DEVICE = 8


class _FilePart(NamedTuple):
    """One of `part_count` equal row ranges of a file."""

    file_index: int
    part_index: int
    part_count: int


def fit_with_dask(command: FitCommand, dataset: Dataset, model: Any, run: FitRun) -> Any:
    """Return the fitted model, and add its row counts to `run`."""
    from distributed import Client, Queue

    from gpu_birch.dask import fit_sources
    from gpu_birch.dask.workers import start_gpu_client
    from gpu_birch.host.devices import choose_device

    sources, devices = dataset.get_nonempty_sources(), command.devices
    if devices:
        choose_device(devices[0])  # Raises early if the solver's device is unusable.
    part_count = len(devices) if len(sources) < _MIN_FILES_PER_DEVICE * len(devices) else 1
    with start_gpu_client(devices) if devices else Client(command.scheduler) as client:
        queue = Queue(client=client)
        read_part = partial(
            _read_part, command.read_options, dataset.first_selection, model.metric, queue.name
        )
        readers = [
            partial(read_part, source.to_absolute(), _FilePart(file_index, part_index, part_count))
            for part_index in range(part_count)
            for file_index, source in enumerate(sources)
        ]
        model = fit_sources(model, readers, client, n_runs=len(devices) or None)
        # A part whose worker was lost is read again, and so reports twice.
        reports = {tuple(report["part"]): report for report in queue.get(batch=True)}
        queue.close()
    run.row_count, run.position = int(model.n_samples_seen_), Position(len(dataset.sources))
    for report in reports.values():
        run.add_skipped_counts(report["skipped_counts"])
        run.blank_line_count += report["blank_line_count"]
    return model


def _read_part(
    options: ReadOptions,
    first_selection: Selection,
    metric: str,
    queue_name: str,
    source: Source,
    part: _FilePart,
) -> Iterator[Any]:
    """Yield the batches of `part` on a worker, then put the counts of skipped rows into the queue."""
    from distributed import Queue

    skipped_counts, blank_line_count = Counter[str](), 0

    def count_skipped_rows(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        nonlocal blank_line_count
        for chunk in chunks:
            yield chunk
            blank_line_count += chunk.block.ignored_line_count
            if options.skip_invalid or chunk.block.row_faults:
                skipped_counts.update(
                    chunk.count_skipped_rows(chunk.filter_valid_rows(metric, skip_invalid=True)[1])
                )

    with Dataset([source], options, first_selection=first_selection, hash_rows=True) as dataset:
        yield from iterate_batches(dataset, count_skipped_rows(_read_part_chunks(dataset, part)), metric)
    report = {
        "part": list(part),
        "skipped_counts": dict(skipped_counts),
        "blank_line_count": blank_line_count,
    }
    Queue(queue_name).put(report)


def _read_part_chunks(dataset: Dataset, part: _FilePart) -> Iterator[Chunk]:
    if dataset.n_rows is None:  # The file is not seekable by row, so whole files are assigned round-robin.
        if part.part_index == part.file_index % part.part_count:
            with dataset.prefetch_chunks() as chunks:
                yield from chunks
        return
    start, stop = (
        dataset.n_rows * index // part.part_count for index in (part.part_index, part.part_index + 1)
    )
    with dataset.prefetch_chunks(Position(0, start)) as chunks:
        for chunk in chunks:
            yield chunk if chunk.end.row <= stop else chunk[: stop - chunk.end.row]
            # The last part reads to the end of the file, where a reader may still detect corruption.
            if chunk.end.row >= stop and part.part_index + 1 < part.part_count:
                return
