"""The estimator interface that plots and reports use. Importing the estimators would be circular."""

from typing import Any, Protocol

import numpy as np

from gpu_birch.coreset.tables import Clustering
from gpu_birch.coreset.value import Coreset
from gpu_birch.host.summary import Levels


class ModelLike(Protocol):
    @property
    def coreset_(self) -> Coreset: ...

    @property
    def history_(self) -> np.ndarray: ...

    def summary(self) -> dict[str, Any]: ...

    def _build_clustering(self) -> Clustering: ...

    def _copy_tree_levels(self) -> Levels: ...
