import numpy as np
import pytest

from tests.optional_modules import OptionalModule

dask, distributed = OptionalModule("dask"), OptionalModule("distributed")


@pytest.fixture(scope="module")
def cluster():
    # An idle worker may steal a persisted partition, which would make transfers nondeterministic.
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=50,
        ) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture(scope="session")
def X():
    rng = np.random.default_rng(0)
    return rng.normal(size=(6000, 4)) + rng.normal(0, 20, (5, 4))[rng.integers(5, size=6000)]
