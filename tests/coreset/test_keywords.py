import numpy as np
import pytest

from gpu_birch.coreset import keywords
from gpu_birch.coreset.keywords import TextSampler


def count_words(clusters, texts, chunk_size=1000):
    clusters, sampler = np.array(clusters), TextSampler(max(clusters) + 1)
    for start in range(0, len(texts), chunk_size):
        sampler.add_texts(clusters[start : start + chunk_size], texts[start:].__getitem__)
    return sampler.count_words()


def test_keywords_exclude_stop_words_plurals_and_words_of_all_clusters():
    texts = ["The Perl library", "library of the games game"] * 50 + ["ignored"]
    assert count_words([0, 2] * 50 + [-1], texts).find_keywords() == ["perl", "", "game"]


def test_groups_have_the_words_that_their_clusters_share():
    counts = count_words([0, 1, 2] * 50, ["python web", "python math", "font"] * 50)
    assert counts.merge_clusters(np.arange(3), np.array([0, 0, 1])).find_keywords() == [
        "python, math, web",
        "font",
    ]


@pytest.mark.parametrize(("text", "expected"), [("Größe", "größe"), ("हिन्दी", "हिन्दी"), ("=1+2 <> the", "")])
def test_words_contain_letters_and_combining_marks(text, expected):
    assert count_words([0] * 20 + [1] * 20, [text] * 20 + [""] * 20).find_keywords() == [expected, ""]


def test_sample_is_bounded_uniform_and_independent_of_chunks(monkeypatch):
    monkeypatch.setattr(keywords, "_MAX_TEXTS_PER_CLUSTER", 200)
    clusters, texts = np.arange(9000) % 2, [f"{'early' if i < 6000 else 'late'} row{i}" for i in range(9000)]
    expected, actual = (count_words(clusters, texts, chunk_size) for chunk_size in (9000, 77))
    assert len(actual.words) == 402 and actual.words.tolist() == expected.words.tolist()
    assert actual.counts[:, [0]].sum() == pytest.approx(6000, rel=0.1)
