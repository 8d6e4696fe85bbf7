import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

from gpu_birch import read_chunks
from gpu_birch.io.errors import InputError

X = np.random.default_rng(0).normal(size=(6, 3)).round(3)


@pytest.mark.parametrize("tokens", [["the", '"Yes', ",", "#", '"No', "a\u00a0b"], list("913572")])
@pytest.mark.parametrize("line_end", ["\n", " \n", "\r\n"])
def test_word2vec_tokens_and_vectors_are_read(tmp_path, read, tokens, line_end):
    lines = ["6 3", *(" ".join([token, *map(str, row)]) for token, row in zip(tokens, X, strict=True))]
    (path := tmp_path / "a.vec").write_bytes(line_end.join([*lines, ""]).encode())
    np.testing.assert_array_equal(read(tmp_path), X)
    assert next(read_chunks(path, id_column=1)).ids.tolist() == tokens


def test_two_integer_columns_are_not_detected_as_word2vec(tmp_path, read):
    (path := tmp_path / "a.txt").write_text("2 1\n7 3\n4 4\n")
    assert read(path).tolist() == [[2, 1], [7, 3], [4, 4]]


def test_arff_and_libsvm_are_rejected_with_their_format(tmp_path, read):
    (path := tmp_path / "a.txt").write_text("% a,b\n@RELATION r\n@ATTRIBUTE x real\n@DATA\n1,2\n")
    with pytest.raises(InputError, match="is ARFF"):
        read(path)
    dump_svmlight_file(X * (X > -0.6), range(6), str(path), comment="made today")
    with pytest.raises(InputError, match="libsvm format"):
        read(path)
