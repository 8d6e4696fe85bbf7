"""The progress bars of `fit` and of the k-means solver, for terminals and notebooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def show_ingest_progress(verbose: bool, total_row_count: int | None) -> Iterator[Callable[[int], object]]:
    """Yield a callback that takes the cumulative number of ingested rows."""
    if not verbose:
        yield lambda row_count: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total_row_count, unit=" rows", unit_scale=True) as bar:
        yield lambda row_count: bar.update(row_count - bar.n)


@contextmanager
def show_solve_progress(verbose: bool) -> Iterator[Callable[[float], object]]:
    """Yield a callback that takes the completed fraction. The bar appears after one second."""
    if not verbose:
        yield lambda fraction: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=1.0, bar_format="solving {l_bar}{bar}| {elapsed}", delay=1) as bar:
        yield lambda fraction: bar.update(fraction - bar.n)
