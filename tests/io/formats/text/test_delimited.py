import bz2
import csv
import gzip
import io
import lzma

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_birch import read_chunks
from gpu_birch.io.errors import InputError

X = [[1.5, -4, 1200.25], [2.25, 7, 80], [0.5, 3, 9.5]]
CLEAN = "name,a,b,c\nann,1.5,-4,1200.25\nbob,2.25,7,80\ncy,0.5,3,9.5\n"
HEADERLESS = "1.5,-4,1200.25\n2.25,7,80\n0.5,3,9.5\n"
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture
def read_text(tmp_path, read):
    def read_text(text, **options):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read(tmp_path / "t.csv", **options)

    return read_text


def add_index_column(text, first):
    labels = [*first, "0", "1", "2"]
    return "".join(
        f"{label}{',' * (i > 0)}{line}\n"
        for i, (label, line) in enumerate(zip(labels, text.splitlines(), strict=True))
    )


EQUIVALENT_FILES = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "decimal commas, no header": HEADERLESS.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'a,b,c\n"1,5",-4,"1200,25"\n"2,25",7,80\n"0,5",3,"9,5"\n',
    "tabs": CLEAN.replace(",", "\t").replace("ann", "ann 1 2, 3"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "aligned": "  " + HEADERLESS.replace(",", "  \t ").replace("\n", " \n "),
    "space after comma": CLEAN.replace(",", ", "),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "byte-order mark": "\ufeff" + HEADERLESS,
    "utf-16": CLEAN.encode("utf-16"),
    "latin-1 in a text column": CLEAN.replace("ann", "Zoë").encode("latin-1"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "title": "Survey, 2020\n\n" + CLEAN,
    "padded title": "Survey,,,\nRows,3,,\n,,,\n" + CLEAN,
    "title, no header": "Survey\n" + HEADERLESS,
    "sep line": "sep=;\n" + SEMICOLONS,
    "group names": "who,size,,\n" + CLEAN,
    "empty rows": CLEAN.replace("bob", "\n  \n,,,\nbob") + ",,,\n\n",
    "trailing columns": CLEAN.replace("\n", ",,\n"),
    "trailing separator in the data only": CLEAN.replace("\n", ",\n").replace("c,\n", "c\n"),
    "trailing separator in the header only": CLEAN.replace("c\n", "c,\n"),
    "no header": HEADERLESS,
    "savetxt": "# made today\n# a b c\n" + HEADERLESS.replace(",", " "),
    "pandas index": add_index_column(CLEAN, [","]),
    "pandas index, saved twice": add_index_column(add_index_column(CLEAN, ["Unnamed: 0,"]), [","]),
    "pandas default names": "0,1,2\n" + HEADERLESS,
    "pandas default names and index": add_index_column("0,1,2\n" + HEADERLESS, [","]),
    "R": '"a" "b" "c"\n"1" 1.5 -4 1200.25\n"2" 2.25 7 80\n"3" 0.5 3 9.5\n',
    "numbers below the header": CLEAN.replace("ann", "0,1,2,3\nann"),
    "line break and quote in text": CLEAN.replace("ann", '"a\n""n"", or\n"').replace("bob", '5" disk'),
    "line break in a name": CLEAN.replace(",a,", ',"a\n(m)",'),
    "two levels of pandas index": ",,a,b,c\n"
    + "".join(f"0,{i},{line}\n" for i, line in enumerate(HEADERLESS.split())),
    "lists": "id,v\n"
    + "".join(f'{i},"[{line}]"\n' for i, line in enumerate(HEADERLESS.replace(",", ", ").splitlines())),
    "lists as NumPy prints them": "".join(
        f'"[ {line}]"\n'.replace(",", "\n ") for line in HEADERLESS.split()
    ),
    "comments between rows": CLEAN.replace("bob", "# a note\n#\n## x, y, z, w\nbob") + "#end\n",
    "comment with one word per column": "####\n## Group: first\n"
    + HEADERLESS.replace(",", " ")
    + "## Count: 3\n",
    "commented-out row": HEADERLESS + "# 1,2,3\n#4,5,6\n",
    "more comments than rows": "# 1 2\n" * 9 + CLEAN,
    "values that start with #": CLEAN.replace("ann", "#ff0000").replace("bob", "#"),
    "only values that start with #": "".join(f"#a{line}\n" for line in CLEAN.splitlines()),
    "repeated names": CLEAN.replace("a,b,c", "a,a,a"),
    "signs and exponents": CLEAN.replace("-4", "\u22124").replace("80", "+8E1").replace("0.5", ".5"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_csv_variants_yield_identical_rows(read_text, pipe_of, read, name):
    np.testing.assert_array_equal(read_text(text := EQUIVALENT_FILES[name]), X)
    np.testing.assert_array_equal(read(pipe_of(text if isinstance(text, bytes) else text.encode())), X)


@pytest.mark.parametrize(
    ("text", "hint", "options", "expected"),
    [
        ("a;b\n1,234;5\n", "--decimal ','", {"decimal": ","}, [[1.234, 5]]),
        ("a;b\n1.234;5\n", "--thousands '.'", {"thousands": "."}, [[1234, 5]]),
        (CLEAN.replace("1200.25", '"1,200.25"'), "--thousands ','", {"thousands": ","}, X),
        ("a;b\n1\u00a0200,5;0,5\n", "--thousands space", {"thousands": "space"}, [[1200.5, 0.5]]),
        ("2019,2020,2021\n" + HEADERLESS, "--header", {"header": True}, X),
        ("0,1\n5,3\n", "--no-header", {"header": False}, [[0, 1], [5, 3]]),
        ("1,x,3\n" + HEADERLESS, "word 'x'.*--no-header", {"header": False, "skip_invalid": True}, X),
        ("#DIV/0!,2,3\n" + HEADERLESS, "--no-header", {"header": False, "skip_invalid": True}, X),
        (CLEAN.replace("ann", '"ann').replace("cy", 'cy"'), "--no-quotes", {"quotes": False}, X),
        ('n,a\r"x,1\ry",2\r', "--no-quotes", {"quotes": False}, [[1], [2]]),
        (CLEAN.replace("cy", '"cy'), "--no-quotes", {"quotes": False}, X),
        ('a,b\n1,"x\n2,y"\n', "--quotes", {"quotes": True}, [[1]]),
        ("1.5,2,3,4,5,6,7,8.5\n" + "1," * 7 + "1\n", "--header", {"header": True}, [[1] * 8]),
        ('v\n"[1, 2]"\n"[3, 4]"\n[5]\n', "row 4.*not a list of 2", {"skip_invalid": True}, [[1, 2], [3, 4]]),
        ("value\n1,5\n2,25\n", "--delimiter", {"delimiter": ";"}, [[1.5], [2.25]]),
        ("My data\n" + HEADERLESS.replace(",", " "), "--skip-rows 1", {"skip_rows": 1}, X),
        (CLEAN.replace("name", "Größe").encode("cp1252"), "--encoding", {"encoding": "cp1252"}, X),
        (CLEAN.replace("ann", ",m,s,kg\nann"), "row 2, column 'a': 'm'", {"skip_invalid": True}, X),
    ],
)
def test_ambiguous_file_error_names_the_resolving_option(read_text, text, hint, options, expected):
    with pytest.raises(InputError, match=hint):
        read_text(text)
    np.testing.assert_array_equal(read_text(text, **options), expected)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("dee,1,oops,3", "row 6, column 'b': 'oops' is not"),
        ("dee,1,,3", "row 6, column 'b': the value is missing"),
        ("dee,1,NA,3", r"row 6, column 'b': the value is missing \('NA'\)"),
        ("dee,1,inf,3", "row 6, column 'b': 'inf' is not"),
        ("dee,1,(4),3", r"row 6, column 'b': '\(4\)' is not"),
        ("dee,,,", "row 6, column 'a': the value is missing"),
        ("dee,1,2", "row 6: the row has 3 fields, expected 4"),
        ("dee,1,2,3,4", "row 6: the row has 5 fields, expected 4"),
    ],
)
@pytest.mark.parametrize("chunk_bytes", [20, 1000])
def test_invalid_row_is_reported_or_skipped(tmp_path, read_text, row, cause, chunk_bytes):
    np.testing.assert_array_equal(read_text(f"{CLEAN}\n{row}\n", skip_invalid=True), X)
    with pytest.raises(InputError, match=f"t.csv, {cause}.*--skip-invalid"):
        list(read_chunks(tmp_path / "t.csv", chunk_bytes=chunk_bytes))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("below", ["", "\n", "\n\n \n,,,\n", "\nSource: a survey\n"])
def test_totals_row_is_invalid(tmp_path, line_end, below):
    (path := tmp_path / "t.csv").write_text(f"{CLEAN}Total,4.25,6,1289.75{below}", newline=line_end)
    with pytest.raises(InputError, match="row 5: the row contains the totals"):
        list(read_chunks(path))
    np.testing.assert_array_equal(*read_chunks(path, skip_invalid=True), X)


def test_literal_quote_does_not_split_a_quoted_field_across_chunks(tmp_path):
    (path := tmp_path / "t.csv").write_bytes(text := b'a,b,note\n1,2,5" disk\n3,4,"x\n8,9,y\nz"\n5,6,w\n')
    for chunk_bytes in range(1, len(text)):
        rows = np.concatenate(list(read_chunks(path, quotes=True, chunk_bytes=chunk_bytes)))
        assert rows.tolist() == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("header", "delimiter"),
    [("# a b c", " "), ("# a,b,c", ","), ("#a,b,c", ","), ("# x,y,z\na,b,c", ","), ("a,b,c\n# x,y,z", ",")],
)
def test_header_is_found_among_comments(read_text, header, delimiter):
    text = f"# title\n{header}\n{HEADERLESS.replace(',', delimiter)}"
    np.testing.assert_array_equal(read_text(text, columns="c,b"), np.array(X)[:, :0:-1])


def test_comment_is_not_a_row_and_keeps_row_numbers(tmp_path):
    (path := tmp_path / "t.csv").write_text("a\n1\n# note\n2\nx\n")
    assert next(read_chunks(path, skip_invalid=True)).kept.tolist() == [True, True, False]
    with pytest.raises(InputError, match="row 5, column 'a'"):
        list(read_chunks(path))


@pytest.mark.parametrize("field", ["1,", '"1",', "1 ", "1\t"])
def test_oversized_row_is_rejected_before_parsing(read_text, monkeypatch, field):
    monkeypatch.setattr(csv, "reader", lambda *_, **__: [])
    with pytest.raises(InputError, match="more than 131,072 fields"):
        read_text(field * 140_000 + "1\n")
    monkeypatch.setattr("gpu_birch.io.formats.text.lines.MAX_RECORD_BYTES", 1 << 20)
    with pytest.raises(InputError, match="row of over 1 MiB"):
        read_text("a\n" + field * (1 << 20) + "1\n")


def test_long_text_field_does_not_count_toward_the_column_limit(read_text):
    np.testing.assert_array_equal(read_text(CLEAN.replace("ann", '"' + "a, " * 140_000 + '"')), X)
    np.testing.assert_array_equal(read_text(CLEAN.replace("ann", "a " * 140_000)), X)


def test_consecutive_integers_are_not_detected_as_a_header(read_text):
    np.testing.assert_array_equal(read_text("0,1,2\n3,4,5\n"), [[0, 1, 2], [3, 4, 5]])
    np.testing.assert_array_equal(read_text("a,b,c\n0,1,2\n3.5,4,9\n"), [[0, 1, 2], [3.5, 4, 9]])
    np.testing.assert_array_equal(read_text("x\n1\n2"), [[1], [2]])


@pytest.mark.parametrize("late", ["a,b\n{}3.5,4\n", "a;b\n{}3,5;4\n", "a;b\n{}3.5;4\n"])
def test_decimal_mark_is_detected_after_the_sample(read_text, late):
    rows = read_text(late.format(f"1{late[1]}2\n" * 100_000))
    assert rows.shape == (100_001, 2)
    assert rows[-1].tolist() == [3.5, 4]


@pytest.mark.parametrize("mark", ".,")
def test_ambiguous_separator_after_the_sample_is_rejected(read_text, mark):
    text = "a;b\n" + "1;2\n" * 2000 + f"1{mark}234;5\n"
    with pytest.raises(InputError, match=f"--thousands '{mark}'"):
        read_text(text)
    assert read_text(text, thousands=mark)[-1].tolist() == [1234, 5]
    assert read_text(text, decimal=mark)[-1].tolist() == [1.234, 5]


@pytest.mark.parametrize("start", ["", "pending"])
def test_column_that_becomes_numeric_after_the_sample_is_rejected(read_text, start):
    text = "a,b\n" + f"1,{start}\n" * 2000 + "1,2\n" * 2000
    with pytest.raises(InputError, match="column 'b' is initially non-numeric"):
        read_text(text)
    assert read_text(text, exclude="b").shape == (4000, 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('a,b\n1,"x\n2,y\n3,z\n', "quote that is never closed"),
        (gzip.compress(HEADERLESS.encode() * 100, mtime=0)[:-10], "truncated"),
        ("a,b\nx,y\n", "no numeric column"),
        ("a,b\n", "no rows"),
        ("\n\n", "is empty"),
    ],
)
def test_unreadable_file_error_names_the_cause(read_text, text, cause):
    with pytest.raises(InputError, match=cause):
        read_text(text)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    rows=st.lists(
        st.tuples(st.text('ab ,;"\n\té', max_size=6), st.floats(-1e30, 1e30), st.integers(-999, 999)),
        min_size=1,
    ),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    chunk_bytes=st.integers(1, 200),
)
def test_csv_writer_output_round_trips(tmp_path_factory, rows, delimiter, quoting, line_end, chunk_bytes):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=line_end)
    writer.writerows([("note", "x", "y"), *rows])
    (path := tmp_path_factory.getbasetemp() / "written.csv").write_bytes(text.getvalue().encode())
    result = np.concatenate(list(read_chunks(path, quotes=True, chunk_bytes=chunk_bytes)))
    np.testing.assert_array_equal(result, [row[1:] for row in rows])


def test_na_value_with_a_decimal_comma_is_rejected(read_text):
    text = "a;b\n1,5;9\n-999,9;2\n2,5;3\n"
    with pytest.raises(InputError, match=r"write one as -999\.9"):
        read_text(text, na_values="-999,9", skip_invalid=True)
    assert read_text(text, na_values="-999.9", skip_invalid=True).tolist() == [[1.5, 9], [2.5, 3]]
    assert read_text(text, na_values="2,9", skip_invalid=True).tolist() == [[2.5, 3]]


def test_na_values_are_ignored_in_kind_inference(read_text):
    text = "a,b\n1,none\n2,none\n3,4\n"
    assert read_text(text, na_values=["none"], skip_invalid=True).tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("a,b\n1,2\n,\n\n \n3,4\n,\n", [True, False, True, False]),
        ('a\n1\n\n""\n3\n\n', [True, False, False, True]),
    ],
)
def test_row_of_empty_fields_is_false_in_the_kept_mask(tmp_path, text, kept):
    (path := tmp_path / "t.csv").write_text(text)
    assert next(read_chunks(path)).kept.tolist() == kept


@pytest.mark.parametrize("chunk_bytes", [64, 100, 8 << 20])
@pytest.mark.parametrize("last", ["Total,{},{}", ",{},{}"])
def test_totals_row_is_detected_across_chunks_and_after_resuming(tmp_path, read_text, last, chunk_bytes):
    rows = np.random.default_rng(0).integers(1, 50, (60, 2))
    text = "name,a,b\n" + "".join(f"x,{a},{b}\n" for a, b in rows) + last.format(*rows.sum(axis=0))
    np.testing.assert_array_equal(read_text(text, skip_invalid=True), rows)
    with pytest.raises(InputError, match="row 62: the row contains the totals"):
        list(read_chunks(tmp_path / "t.csv", chunk_bytes=chunk_bytes))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    notes=st.lists(
        st.sampled_from(["x", '"Yes', 'no"', '"a, b"', '"c"', '5" disk', "d, e"]), min_size=3, max_size=12
    ),
    note_index=st.integers(0, 2),
    chunk_bytes=st.sampled_from([30, 1000]),
)
def test_unmatched_quotes_preserve_the_row_count(tmp_path_factory, notes, note_index, chunk_bytes):
    def format_line(note, *cells):
        return ",".join([*cells[:note_index], note, *cells[note_index:]]) + "\n"

    text = format_line("note", "a", "b") + "".join(
        format_line(note, "1.5", "2") for note in ["x"] * 13 + notes
    )
    (path := tmp_path_factory.getbasetemp() / "stray.csv").write_text(text)
    try:
        chunks = list(read_chunks(path, skip_invalid=True, chunk_bytes=chunk_bytes))
    except InputError as error:
        assert "--no-quotes" in str(error)
        chunks = list(read_chunks(path, skip_invalid=True, chunk_bytes=chunk_bytes, quotes=False))
    assert sum(len(rows if rows.kept is None else rows.kept) for rows in chunks) == 13 + len(notes)
