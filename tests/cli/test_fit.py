import subprocess
import sys
from pathlib import Path
from unittest.mock import create_autospec

import numpy as np
import pandas as pd
import pytest

from gpu_birch import BICO, Birch, StreamKMPlusPlus, load
from gpu_birch.cli import lazy_imports
from gpu_birch.io.model_file import read_header


@pytest.mark.parametrize("file", ["x.npy", "x.csv"])
def test_fit_equals_the_estimator(cli, X, file):
    result = cli(f"fit {file} -k 3 --seed 0 -o m")
    np.testing.assert_array_equal(load("m").cluster_centers_, BICO(3, random_state=0).fit(X).cluster_centers_)
    assert "3,000 rows of 4 features" in result.stdout
    assert ("'name' (text)" in result.stdout) == (file == "x.csv")
    assert sorted(path.name for path in Path().iterdir() if path.suffix != ".lock") == ["m", "x.csv", "x.npy"]


def test_options_are_passed_to_the_estimator(cli, X):
    options = "--metric cosine --coreset-size 50 --branching-factor 0 --threshold 1e-6 --half-life 500"
    cli(f"fit x.csv -k 2 --seed 1 --device cpu --columns c,a {options} -o m")
    expected = BICO(
        2,
        coreset_size=50,
        branching_factor=None,
        initial_threshold=1e-6,
        metric="cosine",
        half_life=500,
        random_state=1,
    )
    np.testing.assert_array_equal(load("m").cluster_centers_, expected.fit(X[:, [2, 0]]).cluster_centers_)
    assert load("m").feature_names_in_.tolist() == ["c", "a"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            "birch --criterion distance",
            Birch(threshold=0, max_subclusters=600, global_step="kmeans", criterion="distance"),
        ),
        (
            "birch --coreset-size 50 --threshold 0.1",
            Birch(threshold=0.1, max_subclusters=50, global_step="kmeans", criterion="variance"),
        ),
        ("streamkm --reducer sensitivity", StreamKMPlusPlus(reducer="sensitivity")),
    ],
    ids=["birch", "birch-capped", "streamkm"],
)
def test_algorithm_option_selects_the_estimator(cli, X, options, expected):
    cli(f"fit x.npy -k 3 --seed 0 --algorithm {options} -o m")
    expected.set_params(n_clusters=3, random_state=0).fit(X)
    np.testing.assert_array_equal(load("m").cluster_centers_, expected.cluster_centers_)
    assert cli("predict m x.npy").stdout.split() == list(map(str, expected.labels_))
    cli("fit x.csv --update --algorithm bico -o m", error="cannot change --algorithm")
    np.save("more.npy", X + 1)
    assert cli(f"fit more.npy --update --algorithm {options} -o m --json").json["n_samples_seen"] == 6000


def test_files_are_distributed_over_a_dask_cluster(cli, X):
    frame = pd.read_csv("x.csv").assign(w=2)
    frame[:1000].to_parquet("1.parquet")
    frame[1000:].iloc[:, ::-1].to_csv("2.csv", index=False)
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "processes": False}
    with pytest.importorskip("distributed").LocalCluster(
        n_workers=2, threads_per_worker=1, scheduler_kwargs={"dashboard": False}, **local
    ) as cluster:
        command = f"fit 1.parquet 2.csv -k 3 --weight-column w --scheduler {cluster.scheduler_address} -o m"
        assert cli(f"{command} --refine 1 --json").json["rows_read"] == 3000
        frame.assign(a=frame.a.mask(frame.index == 5)).to_csv("2.csv", index=False)
        cli(command, error="2.csv, row 7, column 'a'")
        frame[1000:].assign(a=frame.a.mask(frame.index == 1005)).to_csv("2.csv", index=False)
        summary_fields = cli(f"{command}2 --skip-invalid --json").json
        assert (summary_fields["rows_read"], summary_fields["skipped_rows"]) == (2999, 1)
    frame[:1000].to_feather("copy.feather")
    assert cli("fit copy.feather --update --weight-column w -o m --json").json["n_samples_seen"] == 3000
    coreset = load("m").coreset_
    np.testing.assert_allclose(coreset.weights @ coreset.points, 2 * X.sum(axis=0))
    assert load("m").feature_names_in_.tolist() == list("abcd")


def test_few_files_are_split_across_devices(cli, X):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(w=np.arange(len(X)) % 3)
    frame.loc[[0, 2000], "b"] = np.nan
    frame[:2999].to_parquet("1.parquet", row_group_size=700)
    frame[2999:].to_feather("2.feather")
    options = "-k 3 --weight-column w --skip-invalid -o m --json"
    summary_fields = cli(f"fit 1.parquet 2.feather --device cpu,cpu --refine 1 {options}").json
    assert (summary_fields["rows_read"], summary_fields["skipped_by_column"]) == (2998, {"b": 2})
    coreset, kept = load("m").coreset_, frame.dropna()
    np.testing.assert_allclose(coreset.weights @ coreset.points, kept.w @ kept[list("abcd")])
    assert [segment["row_count"] for segment in read_header("m")["provenance"]["segments"]] == [1499, 1500, 1]
    frame.to_parquet("joined.parquet")
    assert cli(f"fit joined.parquet --update {options}").json["n_samples_seen"] == 2998


def test_refine_runs_weighted_lloyd_iterations(cli, X):
    weights = np.arange(len(X)) % 3
    pd.DataFrame(X, columns=list("abcd")).assign(w=weights).to_parquet("x.parquet")
    cli("fit x.parquet -k 7 --coreset-size 80 --seed 0 --weight-column w --refine 2 -o m")
    centers = BICO(7, coreset_size=80, random_state=0).fit(X, sample_weight=weights).cluster_centers_
    for _ in range(2):
        labels = np.linalg.norm(X[:, None] - centers, axis=2).argmin(axis=1)
        centers = np.array(
            [np.average(X[labels == i], axis=0, weights=weights[labels == i]) for i in range(7)]
        )
    np.testing.assert_allclose(load("m").cluster_centers_, centers)


def test_dominant_column_is_reported(cli, X):
    np.save("even.npy", X / X.std(axis=0))
    assert "variance" not in cli("fit even.npy -k 3 -o m").stderr
    pd.DataFrame(X * [1, 1, 1000, 1], columns=["a", "b", "grams", "d"]).to_csv("t.csv", index=False)
    note = cli("fit t.csv -k 3 -o m").stderr
    assert "grams holds 100% of the variance" in note and "--scale" in note
    np.save("t.npy", X * [1, 1, 1000, 1])
    assert "column 3 holds 100%" in cli("fit t.npy --exclude 1 -k 3 -o m").stderr


def test_scale_standardizes_columns_and_persists_across_updates(cli, X):
    rows, weights = np.column_stack([X * [1, 1, 1000, 1], np.ones(len(X))]), np.arange(len(X)) % 3
    frame = pd.DataFrame(rows, columns=list("abcde")).assign(w=weights)
    frame[:1000].to_parquet("1.parquet")
    frame[1000:].to_csv("2.csv", index=False)
    assert cli("fit 1.parquet 2.csv -k 3 --scale --weight-column w -o m").stderr == ""
    deviations = np.sqrt(np.cov(rows[:, :4].T, fweights=weights, ddof=0).diagonal())
    np.testing.assert_allclose(load("m").scale, [*deviations, 1])
    centers = load("m").cluster_centers_
    labels = np.linalg.norm((rows[:, None] - centers) / load("m").scale, axis=2).argmin(axis=1)
    assert cli("predict m 1.parquet 2.csv").stdout.split() == list(map(str, labels))
    means = [np.average(rows, axis=0, weights=weights * (labels == label)) for label in range(3)]
    np.testing.assert_allclose(centers, means)

    (frame + 1).to_parquet("3.parquet")
    cli("fit 3.parquet --update --scale --weight-column w -o m")
    np.testing.assert_allclose(load("m").scale, [*deviations, 1])
    cli("fit x.npy -k 3 -o plain")
    cli("fit x.npy --update --scale -o plain", error="cannot add --scale")


def test_max_memory_sets_the_budget(cli, X):
    expected = BICO(3, max_memory="120MB").fit(X).summary()["budget"]
    assert cli("fit x.npy -k 3 --max-memory 120MB -o m --json").json["budget"] == expected
    cli("fit x.npy -k 3 --max-memory 1MB -o m", error="is insufficient")


def test_approximate_is_passed_to_the_estimator(cli, X, monkeypatch):
    spies = {
        name: create_autospec(method := getattr(BICO, name), side_effect=method)
        for name in ["refine", "predict", "nearest"]
    }
    for name, spy in spies.items():
        monkeypatch.setattr(BICO, name, spy)
    for option in ["", "--approximate"]:
        for command in ["fit x.npy -k 3 --refine 1 -o m", "predict m x.npy", "predict m x.npy --distance"]:
            cli(f"{command} {option}")
        assert [spy.call_args.kwargs["approximate"] for spy in spies.values()] == [bool(option)] * 3


def test_invalid_rows_raise_or_are_counted(cli):
    Path("t.csv").write_text("a,b\n1,2\n0,0\n\n3,x\n4,5\n")
    cli("fit t.csv -k 1 -o m", error="t.csv, row 5, column 'b': 'x' is not")
    cli(
        "fit t.csv -k 1 -o m --metric cosine",
        error="t.csv, row 3: --metric cosine cannot normalize a row of all zeros",
    )
    assert not Path("m").exists()
    summary_fields = cli("fit t.csv -k 1 -o m --metric cosine --skip-invalid --json").json
    assert (
        summary_fields["n_samples_seen"],
        summary_fields["skipped_rows"],
        summary_fields["empty_rows"],
    ) == (2, 2, 1)
    cli("fit t.csv -k 4 -o m --skip-invalid", error="-k 4 exceeds the model's 3 rows")
    np.save("nan.npy", [[np.nan]])
    cli("fit nan.npy -k 1 -o m --skip-invalid", error="no valid rows, only 1 invalid row")


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("x.npy -o m", "-k"),
        ("y.npy -k 2 -o m", "y.npy: no such file"),
        ("x.npy -k 2 -o x.npy", "would overwrite an input"),
        ("x.npy -k 2 -o link", "would overwrite an input"),
        ("x.npy -k 2 -o x.csv", "is not a model"),
        ("x.npy -k 2 -o nowhere/m", "directory nowhere does not exist"),
        ("x.npy -k 2 -o -", "standard output"),
        ("x.npy -k 2000000 -o m", "1048576"),
        ("x.npy -k 9 --coreset-size 3 -o m", "at least"),
        ("x.npy -k 2 --device abacus -o m", "abacus"),
        ("x.npy -k 2 --reducer tree -o m", "--reducer does not apply to --algorithm bico"),
        ("x.npy -k 2 --refine 1 --half-life 9 -o m", "--refine cannot be used with --half-life"),
        ("x.npy -k 2 --resume --scheduler unused -o m", "--scheduler cannot be used with --resume"),
        ("x.npy --update --device cuda:0,cuda:1 -o m", "several GPUs cannot be used with --update"),
        ("- -k 2 --scale -o m", "--scale requires files"),
        ("x.npy -k 2 --scale --metric cosine -o m", "--scale cannot be used with --metric cosine"),
        ("- -k 2 --refine 1 -o m", "--refine requires files"),
        ("x.npy --update -o m", "requires an existing model"),
    ],
)
def test_invalid_arguments_fail_without_modifying_files(cli, X, arguments, error):
    Path("link").hardlink_to("x.npy")
    before = {path: path.read_bytes() for path in Path().iterdir() if path.suffix != ".lock"}
    assert cli(f"fit {arguments}", error=error).stdout == ""
    assert {path: path.read_bytes() for path in Path().iterdir() if path.suffix != ".lock"} == before


def test_coreset_above_the_memory_limit_is_rejected_early(cli, X, monkeypatch):
    monkeypatch.setattr("gpu_birch.host.runtime.memory._MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr("gpu_birch.host.runtime.memory.get_memory_limit", lambda: 1000)
    cli("fit x.npy -k 3 -o m", error="150 CFs of 4 features would require")


def test_commands_do_not_import_unused_libraries(cli, X):
    code = """
import sys
from gpu_birch.cli import main

assert not {"numpy", "numba", "pyarrow", "sklearn"} & set(sys.modules)
for command in ["fit x.csv -k 3 -o m", "predict m x.csv --distance -o out.csv", "predict m x.npy -o out.npy"]:
    main(command.split(), standalone_mode=False)
slow = {"distributed", "ml_dtypes", "pandas", "scipy.optimize", "scipy.stats", "sklearn.cluster"}
assert not slow & set(sys.modules), slow & set(sys.modules)

import pandas, sklearn.cluster, sklearn.utils.fixes
assert getattr(sklearn.utils.fixes, "pd", pandas).DataFrame is pandas.DataFrame
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_missing_library_gets_no_stub(monkeypatch):
    """scikit-learn tries to import pandas, and some versions use it immediately if the import succeeds."""
    present = []
    monkeypatch.setattr(lazy_imports, "_DEFERRED_MODULES", ["not_installed"])
    monkeypatch.setattr(
        lazy_imports, "import_module", lambda name: present.append("not_installed" in sys.modules)
    )
    lazy_imports.import_scikit_learn()
    assert present == [False]


def test_fit_update_and_export_produce_balanced_centers(cli):
    rows = np.random.default_rng(0).normal(size=(4000, 6))
    rows[::2] = 3 + 0.05 * rows[::2]
    np.save("skewed.npy", rows[:3900])
    np.save("more.npy", rows[3900:])

    def compute_max_size_ratio(centers):
        return np.bincount(np.square(rows[:, None] - centers).sum(axis=2).argmin(axis=1)).max() / 200

    cli("fit skewed.npy -k 20 --seed 0 --balanced -o balanced.model")
    cli("fit skewed.npy -k 20 --seed 0 -o plain.model")
    cli("export plain.model --balanced -o centers.npy")
    assert compute_max_size_ratio(load("plain.model").cluster_centers_) > 8
    cli("fit more.npy --update --balanced -o plain.model")
    for centers in (
        np.load("centers.npy"),
        *(load(f"{name}.model").cluster_centers_ for name in ("balanced", "plain")),
    ):
        assert compute_max_size_ratio(centers) <= 2
    cli("fit skewed.npy -k 20 --balanced --refine 1 -o x.model", error="would unbalance the cluster sizes")
    cli("fit skewed.npy -k 20 --balanced --algorithm birch -o x.model", error="does not apply")
