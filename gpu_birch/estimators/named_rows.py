"""Input rows with their ids and texts, and the cluster keywords that are computed from them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu_birch.coreset.keywords import TextSampler, WordCounts
from gpu_birch.estimators.chunking import InputChecker, iterate_masked_chunks
from gpu_birch.estimators.snapshots import list_cluster_labels
from gpu_birch.io.chunks.chunk_array import ChunkArray


class NamedRows(NamedTuple):
    rows: Any  # (n_rows, n_features), already validated.
    get_name: Callable[[int], str]  # Maps an index into `rows` to the row's name.
    has_ids: bool  # If False, a name is the row's index in the input.
    get_text: Callable[[int], str] | None = None


class WordCounter:
    """Samples the texts of each cluster of one model."""

    def __init__(self, model: Any) -> None:
        self._solution, self._device = model._get_solution(), model._compute_device
        self._labels = list_cluster_labels(self._solution)
        self._sampler = TextSampler(max(len(self._labels), 1))

    def add_rows(self, chunk: NamedRows) -> None:
        if chunk.get_text:
            labels = self._solution.predict_labels(chunk.rows, self._device)
            self._sampler.add_texts(
                np.where(labels < 0, -1, self._labels.searchsorted(labels)), chunk.get_text
            )

    def count_words(self) -> WordCounts:
        return self._sampler.count_words()

    def find_keywords(self) -> dict[int, str]:
        return dict(zip(self._labels.tolist(), self.count_words().find_keywords(), strict=False))


def find_keywords(models: Sequence[Any], chunks: Iterable[NamedRows]) -> list[dict[int, str]]:
    """Return the keywords of each model by label, in one pass over `chunks`."""
    counters = [WordCounter(model) for model in models]
    for chunk in chunks:
        for counter in counters:
            counter.add_rows(chunk)
    return [counter.find_keywords() for counter in counters]


def read_texts(X: Any, texts: Any, check_input: InputChecker) -> Iterator[NamedRows] | None:
    """Return the chunks from which to compute keywords, or None if `X` and `texts` are both None."""
    if X is not None and texts is None:
        raise ValueError("X is used only for keywords, so it requires texts, got texts=None.")
    return read_named_rows(X, None, texts, check_input)


def read_named_rows(X: Any, ids: Any, texts: Any, check_input: InputChecker) -> Iterator[NamedRows] | None:
    """Read `X` with `ids` and `texts`, indexed across all chunks. `texts=True` selects the chunks' ids."""
    columns = {}
    for name, values in ("ids", ids), ("texts", texts):
        if values is not None and X is None:
            raise ValueError(f"{name} describes the rows of X, so it requires X, got X=None.")
        if name == "texts" and values is True:
            continue
        if isinstance(values, str) or not (values is None or hasattr(values, "__len__")):
            raise TypeError(f"{name} must be a sequence with one item per row, got {type(values).__name__}.")
        if values is not None:
            columns[name] = values.array if hasattr(values, "iloc") else values
    return None if X is None else _iterate_named_rows(X, columns, texts is True, check_input)


def _iterate_named_rows(
    X: Any, columns: dict[str, Any], uses_ids_as_texts: bool, check_input: InputChecker
) -> Iterator[NamedRows]:
    row_count = 0
    for chunk, valid_mask in iterate_masked_chunks(X):
        rows = check_input(chunk)
        indices = row_count + (np.arange(rows.shape[0]) if valid_mask is None else np.flatnonzero(valid_mask))
        row_count += rows.shape[0] if valid_mask is None else len(valid_mask)
        for name, values in columns.items():
            if row_count > len(values):
                raise ValueError(
                    f"Expected one item per row: got {len(values):,} {name}, but X has more rows (at least "
                    f"{row_count:,})."
                )
        sources = {name: (values, indices) for name, values in columns.items()}
        if isinstance(chunk, ChunkArray) and chunk.ids is not None:
            sources.setdefault("texts" if uses_ids_as_texts else "ids", (chunk.ids, np.arange(len(chunk))))
        elif uses_ids_as_texts:
            raise ValueError(
                "texts=True requires X from read_chunks(id_column=...), got a chunk without ids."
            )
        name_source = sources.get("ids") or sources.get("texts")
        get_name = partial(_get_row_name, *name_source or (None, indices))
        get_text = partial(_get_row_text, *sources["texts"]) if "texts" in sources else None
        yield NamedRows(rows, get_name, name_source is not None, get_text)
    for name, values in columns.items():
        if row_count < len(values):
            raise ValueError(
                f"Expected one item per row: got {len(values):,} {name}, but X has {row_count:,} rows."
            )


def _get_row_name(ids: Any, input_indices: np.ndarray, index: int) -> str:
    return f"row {input_indices[index]}" if ids is None else str(ids[int(input_indices[index])])


def _get_row_text(texts: Any, input_indices: np.ndarray, index: int) -> str:
    return convert_to_text(texts[int(input_indices[index])])


def convert_to_text(value: Any) -> str:
    """Return a string, an Arrow scalar or UTF-8 bytes as `str`. Any other value, such as NaN, is missing."""
    value = value.as_py() if hasattr(value, "as_py") else value
    return (
        value.decode(errors="replace")
        if isinstance(value, bytes)
        else value
        if isinstance(value, str)
        else ""
    )
