"""Stubs for the parts of PyTorch and BERTopic that the recipes use; the libraries take several GB.

Code that runs with `BUILTINS` imports the real libraries where they are installed, and otherwise the stubs.
"""

import builtins
from contextlib import nullcontext
from importlib.util import find_spec
from types import SimpleNamespace


class Tensor:
    """Exposes its data only through DLPack."""

    def __init__(self, array):
        self._array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, key):
        return Tensor(self._array[key])


def _create_data_loader(tensors, batch_size):
    starts = range(0, len(tensors[0]), batch_size)
    return [[tensor[start : start + batch_size] for tensor in tensors] for start in starts]


class _BERTopic:
    """Calls the clusterer as `BERTopic.partial_fit` does."""

    def __init__(self, umap_model, hdbscan_model, vectorizer_model):
        self.hdbscan_model = hdbscan_model

    def partial_fit(self, documents, embeddings):
        self.hdbscan_model = self.hdbscan_model.partial_fit(embeddings)
        self.topics_ = self.hdbscan_model.labels_


_PACKAGES = {
    "torch": SimpleNamespace(
        from_numpy=Tensor,
        inference_mode=nullcontext,
        nn=SimpleNamespace(Identity=lambda: lambda inputs: inputs),
        utils=SimpleNamespace(
            data=SimpleNamespace(TensorDataset=lambda *tensors: tensors, DataLoader=_create_data_loader)
        ),
    ),
    "bertopic": SimpleNamespace(
        BERTopic=_BERTopic, BaseDimensionalityReduction=dict, OnlineCountVectorizer=dict
    ),
}


def _import_or_stub(name, *arguments):
    package = name.partition(".")[0]
    return (
        _PACKAGES[package]
        if package in _PACKAGES and not find_spec(package)
        else __import__(name, *arguments)
    )


BUILTINS = vars(builtins) | {"__import__": _import_or_stub}
