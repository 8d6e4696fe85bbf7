import re
from pathlib import Path

import numpy as np
import pandas as pd

from gpu_birch import load
from tests.estimators.factories import create_bico
from tests.plot.test_report import Page


def read_page(path="r.html"):
    return Page(Path(path).read_text("utf-8"))


def find_shown_indices(pattern):
    return {int(match[1]) for text in read_page().texts if (match := re.fullmatch(pattern, text))}


def test_report_without_inputs_shows_clusters_and_no_rows(cli, X):
    cli("fit x.csv -k 3 -o '<i>.model'")
    assert cli("report '<i>.model' -o r.html --json").json["file_bytes"] == Path("r.html").stat().st_size
    report = read_page()
    assert all(f"{size:,} rows" in report.text for size in np.bincount(load("<i>.model").predict(X)))
    assert "<i>.model" in report.texts and "holds no rows" in report.text


def test_report_shows_examples_and_exclusions_after_skipped_rows(cli, X):
    frame = pd.read_csv("x.csv").assign(kind="k")
    frame.loc[::3, "a"] = np.nan
    frame.to_csv("x.csv", index=False)
    cli("fit x.csv -k 3 --skip-invalid -o m")
    valid = frame.dropna()
    nearest = set(valid.index[load("m").nearest_rows(valid[list("abcd")]).indices.ravel()])

    cli("report m x.csv -o r.html", error="--skip-invalid")
    cli("report m x.csv --skip-invalid --id-column name --id-column kind -o r.html")
    assert find_shown_indices(r"n(\d+) · k") == nearest
    for text in read_page().text, Page(load("m")._repr_html_()).text:
        assert "Skipped 1,000 invalid rows" in text and "Excluded 'name', 'kind'" in text
    cli("report m x.csv --skip-invalid -o r.html")
    assert find_shown_indices(r"x.csv, row (\d+)") == {
        index + 2 for index in nearest
    }  # 1-based line numbers, after the header


def test_another_k_does_not_modify_the_model_file(cli, X):
    create_bico(3).fit(X).save("m")
    before = Path("m").read_bytes()
    cli("report m -k 7 -o r.html")
    assert find_shown_indices(r"Cluster (\d+)") == set(range(7))
    assert Path("m").read_bytes() == before


def test_invalid_arguments_write_no_report(cli, X):
    create_bico().fit(X).save("m.html")
    create_bico().partial_fit(X[:2]).save("short")
    np.save("narrow.npy", X[:, :2])
    cli("report m.html -o m.html", error="would overwrite an input")
    cli("report m.html -o x.csv", error="must end in .html")
    cli("report m.html -o missing/r.html", error="does not exist")
    cli("report m.html --id-column name -o r.html", error="requires INPUT arguments")
    cli("report m.html narrow.npy -o r.html", error="narrow.npy")
    cli("report x.csv -o r.html", error="x.csv")
    cli("report short -o r.html", error="-k 5 exceeds the model's 2 rows")
    assert not Path("r.html").exists()
