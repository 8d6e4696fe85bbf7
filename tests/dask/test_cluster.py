"""Tests on worker processes. They cannot import this module, so their functions are defined locally."""

import os
from functools import partial

import pytest

pytest.importorskip("distributed")

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from click.testing import CliRunner
from distributed import Client

import gpu_birch.dask as birch_dask
from gpu_birch import load
from gpu_birch.cli import main
from gpu_birch.errors import InvalidRowError
from gpu_birch.host.runtime.threads import get_thread_count
from tests.dask.test_fitting import assert_moments_conserved, assert_same_model
from tests.estimators.factories import ESTIMATOR_FACTORIES, create_bico


@pytest.fixture(scope="module", autouse=True)
def compiled_kernels(X):
    """Fill the kernel cache, so that the workers do not each compile the kernels."""
    for create_model in ESTIMATOR_FACTORIES:
        create_model().fit(X).merge(create_model().fit(X))


def fit_with_local_scheduler(model, data, **options):
    with dask.config.set(scheduler="synchronous"):
        return birch_dask.fit(model, data, **options)


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
def test_distributed_fit_equals_a_local_fit(create_model, client, X):
    data = da.from_array(X, chunks=((0, 1000, 0, 0, *[500] * 10), 4))
    model = birch_dask.fit(create_model(), data, n_runs=7)
    assert_same_model(model, fit_with_local_scheduler(create_model(), data, n_runs=7))
    np.testing.assert_array_equal(birch_dask.predict(model, data).compute(), model.predict(X))


@pytest.mark.parametrize("persisted", [False, True])
@pytest.mark.parametrize("convert", [da.asarray, dd.from_dask_array])
def test_only_models_are_transferred(convert, persisted, client):
    data = da.random.default_rng(0).normal(size=(240_000, 8), chunks=(20_000, 8))
    data = convert(data).persist() if persisted else convert(data)
    client.run(lambda dask_worker: dask_worker.transfer_incoming_log.clear())
    assert birch_dask.fit(create_bico(), data, n_runs=4).n_samples_seen_ == 240_000
    logs = client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
    transferred_keys = [key for log in logs.values() for transfer in log for key in transfer["keys"]]
    assert transferred_keys
    assert all(key[0].startswith(("fit-", "merge-")) for key in transferred_keys)


def test_fit_accepts_filtered_persisted_and_shuffled_frames(client, X):
    frame = pd.DataFrame(X, columns=list("abcd"))
    data = dd.from_pandas(frame, npartitions=6)
    assert_moments_conserved(
        birch_dask.fit(create_bico(), data[data.a > 0].to_dask_array(), n_runs=2), X[X[:, 0] > 0]
    )
    assert_moments_conserved(birch_dask.fit(create_bico(), data.persist(), n_runs=2), X)
    assert_moments_conserved(birch_dask.fit(create_bico(), data.shuffle("a", npartitions=1)), X)
    model = birch_dask.fit(create_bico(), data.shuffle("a"), n_runs=2)
    assert_moments_conserved(model, X)
    np.testing.assert_array_equal(birch_dask.predict(model, data).compute(), model.predict(frame))


def test_sources_run_on_the_given_client_with_one_thread_each(cluster, X):
    parent = os.getpid()

    def read_rows(rows):
        assert os.getpid() != parent
        yield rows

    def get_task_thread_count():
        with birch_dask.workers.limit_task_threads(1):
            return get_thread_count()

    with Client(cluster, set_as_default=False) as client:
        sources = [partial(read_rows, rows) for rows in np.split(X, 3)]
        assert_moments_conserved(birch_dask.fit_sources(create_bico(), sources, client), X)
        assert client.submit(get_task_thread_count).result() == 1


def test_cli_distributes_files_over_workers(cluster, tmp_path, X):
    for i, rows in enumerate(np.split(X, 3)):
        pd.DataFrame(rows, columns=list("abcd")).to_parquet(tmp_path / f"{i}.parquet")
    options = ["-k", "5", "--scheduler", cluster.scheduler_address, "-o", str(tmp_path / "m")]
    result = CliRunner().invoke(main, ["fit", str(tmp_path / "*.parquet"), *options])
    assert result.exit_code == 0, result.output
    assert_moments_conserved(model := load(tmp_path / "m"), X)
    assert list(model.feature_names_in_) == list("abcd")


def test_error_reports_the_global_row_index(client, X):
    invalid_rows = X.copy()
    invalid_rows[4321, 1] = np.nan
    with pytest.raises(InvalidRowError, match="row 4321 contains NaN in column 1"):
        birch_dask.fit(create_bico(), da.from_array(invalid_rows, chunks=(1000, 4)), n_runs=3)


def test_result_is_unchanged_after_a_worker_crash(client, tmp_path, X):
    killed = tmp_path / "killed"

    def crash_worker_once(block, block_id):
        if block_id[0] == 9 and not killed.exists():
            killed.touch()
            os._exit(1)
        return block

    data = da.from_array(X, chunks=(500, 4))
    model = birch_dask.fit(create_bico(), data.map_blocks(crash_worker_once, meta=X[:0]), n_runs=6)
    assert killed.exists()
    assert_same_model(model, fit_with_local_scheduler(create_bico(), data, n_runs=6))
