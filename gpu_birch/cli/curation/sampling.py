"""The top level of `sample`: spool the candidate rows, and then write the selected rows."""

from contextlib import closing

import numpy as np

from gpu_birch.cli import display
from gpu_birch.cli.curation.command import CurationCommand
from gpu_birch.cli.curation.job import CurationJob, filter_table
from gpu_birch.estimators.curation import RowSampler, check_sample_size
from gpu_birch.io.errors import format_count
from gpu_birch.io.output.spool import TableSpool, get_scratch_parent


def run_sample(command: CurationCommand, n: int, levels: list[int] | None, seed: int | None) -> None:
    job = CurationJob(command, {})
    sampler, candidate_indices = RowSampler(job.model, n, levels, seed), []
    with job.open_dataset() as dataset, closing(TableSpool(get_scratch_parent(job.output))) as spool:
        if dataset.n_rows is not None:
            check_sample_size(n, dataset.n_rows)
        with display.read_with_progress("Sampling", dataset, command.quiet) as chunks:
            for table, row_indices, labels in job.map_valid_rows(
                sampler.label_rows, chunks, job.model.metric
            ):
                is_candidate = sampler.add_candidates(labels, row_indices)
                spool.append_table(filter_table(table, is_candidate))
                candidate_indices.append(row_indices[is_candidate])
        is_selected = np.isin(np.concatenate(candidate_indices), sampler.get_selected_rows())
        with job.open_writer(job.output) as append_table:
            for table in spool.pop_tables():
                append_table(filter_table(table, is_selected[: len(table)]))
                is_selected = is_selected[len(table) :]
    rows = f"{n:,} of {format_count(job.row_count, 'row')}"
    job.print_result({"rows_written": n}, {"Sample": f"{job.output}: {rows}"})
