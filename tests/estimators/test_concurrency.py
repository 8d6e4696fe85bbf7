import multiprocessing
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu_birch import BICO, limit_threads
from gpu_birch.host import tuning
from gpu_birch.host.bico import BicoSummary
from gpu_birch.host.runtime import threads
from tests.estimators.factories import ESTIMATOR_FACTORIES
from tests.oracles import assert_same_coreset, make_blobs

X = make_blobs(30_000, 20)


def fit_coreset(create_model):
    with limit_threads(2):
        return create_model().fit(X).coreset_


@pytest.mark.parametrize("create_model", ESTIMATOR_FACTORIES)
def test_concurrent_fits_equal_a_serial_fit(create_model):
    with ThreadPoolExecutor(2) as pool:
        for coreset in pool.map(fit_coreset, [create_model] * 4):
            assert_same_coreset(coreset, fit_coreset(create_model))


def test_concurrent_reads_reflect_only_complete_chunks():
    model = BICO(5, random_state=0).partial_fit(X[:100])
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(lambda: [model.partial_fit(X[i : i + 100]) for i in range(100, len(X), 100)])
        while not writer.done():
            assert model.coreset_.weights.sum() % 100 == 0
        writer.result()
    assert_same_coreset(model.coreset_, BICO(5, random_state=0).partial_fit(X).coreset_)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fit_in_a_forked_child_equals_the_parent():
    expected = fit_coreset(ESTIMATOR_FACTORIES[0])
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same_coreset(pool.apply_async(fit_coreset, ESTIMATOR_FACTORIES[:1]).get(120), expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_waits_for_partial_fit_in_another_thread(monkeypatch):
    model, is_ingesting, insert = BICO(5).partial_fit(X[:100]), threading.Event(), BicoSummary.insert_rows
    model.predict(X[:10])

    def insert_with_delay(*args):
        is_ingesting.set()
        time.sleep(0.1)
        insert(*args)

    def check_model():
        signal.alarm(60)
        assert model.coreset_.weights.sum() == 100 + len(X)

    monkeypatch.setattr(BicoSummary, "insert_rows", insert_with_delay)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: model.partial_fit(X).summary())
        is_ingesting.wait()
        (child := multiprocessing.get_context("fork").Process(target=check_model)).start()
        child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("chunk_rows", [50, 3000, 30_000])
@pytest.mark.parametrize("half_life", [None, 3000])
def test_model_is_resumable_after_sigint_at_any_kernel(monkeypatch, chunk_rows, half_life):
    monkeypatch.setattr(tuning, "MAX_BATCH_ROWS", 4096)

    def create_model():
        return BICO(2, half_life=half_life, random_state=0).partial_fit(X[:10])

    expected, run = create_model().partial_fit(X[10:]).coreset_, threads.run_kernel
    for interrupt_index in range(1, 60, 2):
        calls = iter(range(10**6))

        def run_kernel_and_interrupt(*args, calls=calls, interrupt_index=interrupt_index):
            run(*args)
            if next(calls) == interrupt_index:
                signal.raise_signal(signal.SIGINT)

        model = create_model()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(threads, "run_kernel", run_kernel_and_interrupt)
            for start in range(10, len(X), chunk_rows):
                model.partial_fit(X[start : start + chunk_rows])
        assert model.n_samples_seen_ < len(X)
        assert_same_coreset(model.partial_fit(X[model.n_samples_seen_ :]).coreset_, expected)
