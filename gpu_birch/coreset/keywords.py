"""Finds the keywords that distinguish a bounded sample of each cluster's texts from the other clusters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

_MAX_TEXTS_PER_CLUSTER, _MIN_TEXTS_PER_CLUSTER, _MAX_TEXT_COUNT = 400, 5, 100_000
_MAX_TOTAL_LENGTH, _MAX_TEXT_LENGTH = 30_000_000, 1000  # In characters.
_KEYWORD_COUNT = 4
_MIN_FREQUENCY_RATIO = 1.5
# 2 to 30 characters, starting with a letter. `\w` alone would split words at combining marks.
_WORD_CHARACTER = r"[\w\u0300-\u036f\u0900-\u0963\u0966-\u0dff\u0e31-\u0e4e]"
_TOKEN_PATTERN = rf"(?<!{_WORD_CHARACTER})[^\W\d_]{_WORD_CHARACTER}{{1,29}}"


class WordCounts(NamedTuple):
    counts: Any  # Sparse (n_clusters, n_words): the estimated number of texts that contain the word.
    text_counts: np.ndarray  # (n_clusters,)
    words: np.ndarray  # (n_words,)

    def merge_clusters(self, clusters: np.ndarray, groups: np.ndarray) -> "WordCounts":
        """Return the counts of groups, where `clusters[i]` belongs to `groups[i]`."""
        shape = groups.max() + 1, len(self.text_counts)
        membership = sparse.csr_array((np.ones(len(groups)), (groups, clusters)), shape)
        return WordCounts(membership @ self.counts, membership @ self.text_counts, self.words)

    def find_keywords(self) -> list[str]:
        """Return the comma-separated keywords of each cluster, or "" if it has none.

        A word's score is p·log(p / 1.5q), for its frequency p in the cluster and q in all other clusters.
        """
        entries, word_totals = self.counts.tocoo(), self.counts.sum(axis=0)
        clusters, words, counts = entries.row, entries.col, entries.data
        sizes = self.text_counts[clusters]
        frequencies = counts / sizes
        other_sizes = self.text_counts.sum() - sizes
        other_frequencies = (word_totals[words] - counts + 0.5) / np.where(
            other_sizes, other_sizes + 1, sizes
        )
        scores = frequencies * np.log(frequencies / other_frequencies / _MIN_FREQUENCY_RATIO)
        order = np.lexsort((words, -scores, clusters))
        keywords: list[list[str]] = [[] for _ in self.text_counts]
        for index in order[(compute_group_ranks(clusters[order]) < 2 * _KEYWORD_COUNT) & (scores[order] > 0)]:
            word, selected = self.words[words[index]], keywords[clusters[index]]
            # Its singular or plural form is already selected.
            is_repeat = f"{word}s" in selected or word.removesuffix("s") in selected
            if len(selected) < _KEYWORD_COUNT and not is_repeat:
                selected.append(word)
        return [", ".join(cluster_words) for cluster_words in keywords]


class TextSampler:
    """Keeps a uniform sample of each cluster's texts, independent of the chunk sizes."""

    def __init__(self, n_clusters: int) -> None:
        self._capacity = min(
            max(_MAX_TEXT_COUNT // n_clusters, _MIN_TEXTS_PER_CLUSTER), _MAX_TEXTS_PER_CLUSTER
        )
        self._max_length = min(max(_MAX_TOTAL_LENGTH // (self._capacity * n_clusters), 100), _MAX_TEXT_LENGTH)
        self._rng, self._row_counts = np.random.default_rng(0), np.zeros(n_clusters, int)
        self._texts = np.full((n_clusters, self._capacity), None, object)

    def add_texts(self, clusters: np.ndarray, get_text: Callable[[int], str]) -> None:
        """Apply reservoir sampling. `clusters` has shape (n_rows,), and is negative for rows to ignore."""
        rows = np.flatnonzero(clusters >= 0)
        uniforms, order = self._rng.random(len(rows)), np.argsort(clusters[rows], kind="stable")
        rows, clusters = rows[order], clusters[rows[order]]
        positions = self._row_counts[clusters] + compute_group_ranks(clusters)
        np.add.at(self._row_counts, clusters, 1)
        slots = np.where(positions < self._capacity, positions, uniforms[order] * (positions + 1)).astype(int)
        for index in np.flatnonzero(slots < self._capacity):
            self._texts[clusters[index], slots[index]] = get_text(int(rows[index]))[: self._max_length]

    def count_words(self) -> WordCounts:
        from sklearn.feature_extraction.text import CountVectorizer  # Deferred, since the import is slow.

        clusters, slots = np.nonzero(np.arange(self._capacity) < self._row_counts[:, None])
        k, texts = len(self._row_counts), self._texts[clusters, slots]
        vectorizer = CountVectorizer(binary=True, stop_words="english", token_pattern=_TOKEN_PATTERN)
        if not any(map(vectorizer.build_analyzer(), texts)):  # `fit_transform` rejects an empty vocabulary.
            return WordCounts(sparse.csr_array((k, 0)), self._row_counts, np.empty(0, object))
        weights = np.maximum(self._row_counts / self._capacity, 1)[clusters]
        membership = sparse.csr_array((weights, (clusters, np.arange(len(texts)))), (k, len(texts)))
        counts = membership @ sparse.csr_array(vectorizer.fit_transform(texts))
        return WordCounts(counts, self._row_counts, vectorizer.get_feature_names_out())


def compute_group_ranks(groups: np.ndarray) -> np.ndarray:
    """Return each entry's index within its group. `groups` is sorted."""
    return np.arange(len(groups)) - groups.searchsorted(groups)
