"""The description of a model that `fit`, `merge`, `export` and `info` print."""

from typing import Any

from gpu_birch.cli import display
from gpu_birch.cli.saved_model import SavedModel
from gpu_birch.io.errors import format_count, format_names
from gpu_birch.io.model_file import read_header
from gpu_birch.io.sources.paths import get_file_size


def describe_model(saved: SavedModel) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the fields for --json and the labeled lines for text output, without running k-means."""
    model, byte_count, names = saved.model, get_file_size(saved.path), list(saved.features.names)
    is_solved = not model.has_summary_ or read_header(saved.path)["centers_are_current"]
    has_cost = is_solved and (model.has_summary_ or model._get_solution().cost is not None)
    fields: dict[str, Any] = {
        "model": str(saved.path),
        "file_bytes": byte_count,
        "checkpoint": bool(model.has_summary_ and saved.run and not saved.run.is_finished),
        "centers_only": not model.has_summary_,
        "columns": names,
        "scaled": model.scale is not None and model.scale is not False,
        "half_life": getattr(model, "half_life", None),
        "inertia": float(model.inertia_) if has_cost else None,
    }
    if model.has_summary_:
        fields |= model.summary()
        rows = format_count(fields["n_samples_seen"], "row")
        data = f"{rows} of {format_count(fields['n_features'], 'feature')}"
        data, coreset = f"{data} ({fields['dtype']})", _describe_coreset(fields)
    else:
        fields |= {"metric": model.metric, "n_features": model.n_features_in_, "n_clusters": model.n_clusters}
        data, coreset = format_count(fields["n_features"], "feature"), "none: this model can only label rows"
    cost = fields["metric"] if is_solved else "solved on first use"
    cost += f" cost about {fields['inertia']:.5g}" if has_cost else ""
    n_clusters = len(model.cluster_centers_) if is_solved else fields["n_clusters"]
    lines = {
        "Data": f"{data}, standardized" if fields["scaled"] else data,
        "Columns": format_names(names),
        "Coreset": coreset,
        "Centers": f"{n_clusters:,}, {cost}" if n_clusters else f"any number, {cost}",
        "Checkpoint"
        if fields["checkpoint"]
        else "Model": f"{saved.path} ({display.format_size(byte_count)})",
    }
    return fields, lines


def _describe_coreset(fields: dict[str, Any]) -> str:
    parts = [
        f"{fields['algorithm']}, {format_count(fields['n_cfs'], 'weighted point')}"
        + (f" (at most {fields['budget']:,})" if fields["budget"] else ""),
        fields.get("n_sampled_rows") and f"a sample of {format_count(fields['n_sampled_rows'], 'row')}",
        f"{display.format_size(fields['memory_bytes'])} of memory",
        fields["half_life"] and f"half-life {fields['half_life']:,.10g} rows",
    ]
    return ", ".join(filter(None, parts))
