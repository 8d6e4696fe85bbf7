"""Convert the options of `fit` to estimator parameters."""

from typing import Any

import click

import gpu_birch
from gpu_birch.cli.fitting.command import ALGORITHMS, format_option
from gpu_birch.cli.lazy_imports import import_scikit_learn

_PARAMETER_NAMES = {"clusters": "n_clusters", "seed": "random_state", "threshold": "initial_threshold"}
_BIRCH_PARAMETER_NAMES = _PARAMETER_NAMES | {"coreset_size": "max_subclusters", "threshold": "threshold"}


def create_estimator(options: dict[str, Any], device: str | None) -> Any:
    import_scikit_learn()
    algorithm = options.get("algorithm", "bico")
    model = getattr(gpu_birch, ALGORITHMS[algorithm])(device=device or "auto")
    if algorithm == "birch":
        from gpu_birch.estimators.streamkm import get_unsampled_default_budget

        # `max_subclusters` raises the threshold as needed, so the user need not know the data's scale.
        model.set_params(
            threshold=0.0,
            max_subclusters=get_unsampled_default_budget(options["clusters"]),
            global_step="kmeans",
            criterion="variance",
            compute_labels=False,
        )
    parameters = dict(_to_parameter(model, algorithm, *item) for item in _list_parameter_options(options))
    model.set_params(**parameters)._check_params()
    return model


def apply_update_options(model: Any, options: dict[str, Any]) -> None:
    """Set `n_clusters` and `balanced` for an update, and reject a change to any other parameter."""
    algorithm = next(name for name, estimator in ALGORITHMS.items() if estimator == type(model).__name__)
    if (requested := options.get("algorithm", algorithm)) != algorithm:
        raise click.UsageError(f"--update cannot change --algorithm from {algorithm} to {requested}")
    for option, requested in _list_parameter_options(options):
        name, value = _to_parameter(model, algorithm, option, requested)
        if option in ("clusters", "balanced"):
            model.set_params(**{name: value})
        elif option == "scale":
            if model.scale is None or model.scale is False:
                raise click.UsageError(
                    "--update cannot add --scale: the model was fitted without it. Omit --scale, or fit a "
                    "new model"
                )
        elif (current := getattr(model, name)) != value:
            current = "the default" if current is None else current
            raise click.UsageError(
                f"--update cannot change {format_option(option)} from {current} to {requested}"
            )
    model._check_params()


def _list_parameter_options(options: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(option, value) for option, value in options.items() if option != "algorithm"]


def _to_parameter(model: Any, algorithm: str, option: str, value: Any) -> tuple[str, Any]:
    name = (_BIRCH_PARAMETER_NAMES if algorithm == "birch" else _PARAMETER_NAMES).get(option, option)
    if name not in model.get_params(deep=False):
        raise click.UsageError(f"{format_option(option)} does not apply to --algorithm {algorithm}")
    if option == "scale":  # `scale` is set after the standard deviations are computed.
        return name, None
    return name, None if option == "branching_factor" and value == 0 else value
