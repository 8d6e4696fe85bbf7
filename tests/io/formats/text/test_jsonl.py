import numpy as np
import pytest

from gpu_birch import read_chunks
from gpu_birch.io.errors import InputError

VALID_LINES = '{"id": "a", "w": 2, "v": [1, 2]}\r\n\n{"v": [3.5, 4e0], "w": 0.5, "id": 7, "more": {}}\n'


def test_array_field_is_selected_as_features(tmp_path, read, pipe_of):
    (path := tmp_path / "a.jsonl").write_text("\ufeff" + VALID_LINES.rstrip(), encoding="utf-8")
    np.testing.assert_array_equal(read(path), [[1, 2], [3.5, 4]])
    np.testing.assert_array_equal(read(pipe_of(VALID_LINES.encode())), [[1, 2], [3.5, 4]])
    np.testing.assert_array_equal(
        np.concatenate([w for _, w in read_chunks(path, weight_column="w")]), [2, 0.5]
    )


@pytest.mark.parametrize(
    "text", ["[1, 2]\n[3, 4]\n", '["1", "2"]\n["3", "4"]\n', '{"x": 1, "y": 2}\n{"y": 4, "x": "3"}\n']
)
def test_top_level_arrays_and_numeric_fields_are_read(tmp_path, read, text):
    (path := tmp_path / "a.json").write_text(text)
    np.testing.assert_array_equal(read(path), [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"v": [1, ', "row 4: the line is not valid JSON"),
        ('{"id": 1}', "row 4, column 'v': the value is missing"),
        ('{"v": [1]}', "1 values, expected 2"),
        ('{"v": 1}', "1 is not a list"),
        ('{"v": [1, "x"]}', "not numeric"),
        ('{"v": [1, null]}', "item 2 of the list is missing"),
    ],
)
def test_invalid_line_is_reported_or_skipped(tmp_path, read, line, cause):
    (path := tmp_path / "a.jsonl").write_text(VALID_LINES + line)
    with pytest.raises(InputError, match=cause):
        read(path)
    assert len(read(path, skip_invalid=True)) == 2


@pytest.mark.parametrize(
    "text",
    [
        '{\n  "v": [1, 2]\n}\n',
        "[[1, 2], [3, 4]]",
        '[{"x": 1}, {"x": 2}]\n',
        "[\n[1, 2],\n[3, 4]\n]\n",
        '[{"x": 1},\n{"x": 2}\n]',
    ],
)
def test_json_document_is_rejected(tmp_path, read, text):
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match="not JSON Lines"):
        read(path, skip_invalid=True)


@pytest.mark.parametrize("early", ["", ', "y": null'])
def test_numeric_field_first_seen_after_the_sample_is_rejected(tmp_path, read, monkeypatch, early):
    monkeypatch.setattr("gpu_birch.io.formats.text.lines._HEAD_BYTES", 256)
    (path := tmp_path / "a.jsonl").write_text(f'{{"x": 1{early}}}\n' * 50 + '{"x": 1, "z": "a", "y": 2}\n')
    with pytest.raises(InputError, match="'y' is initially non-numeric but numeric by row 51.*--columns"):
        read(path)
    assert read(path, columns="x").shape == (51, 1)
