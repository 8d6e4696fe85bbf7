"""Conversion of stored models from every released format to the current one."""

import re
from typing import Any

import numpy as np

from gpu_birch.io.sources.fingerprints import (
    ALL_ROWS,
    PIPE_FINGERPRINT,
    compute_file_fingerprint,
    hash_values,
)

FORMAT_VERSION = 3

# Released pickles import these names, which must therefore remain importable from these modules.
PICKLED_NAMES = {
    "gpu_birch.coreset": ["Coreset"],
    "gpu_birch.coreset.value": ["Coreset"],
    "gpu_birch.estimators.bico": ["BICO"],
    "gpu_birch.estimators.birch": ["Birch"],
    "gpu_birch.estimators.stream": ["Stream", "Stream.from_state"],
    "gpu_birch.estimators.streamkm": ["StreamKMPlusPlus"],
    "gpu_birch.host.assignment": ["Assigner"],
    "gpu_birch.host.assignment.assigner": ["Assigner"],
    "gpu_birch.host.assignment.solution": ["Solution"],
    "gpu_birch.host.bico": ["BicoSummary"],
    "gpu_birch.host.birch": ["BirchSummary"],
    "gpu_birch.host.global_step": ["LabelledAssigner"],
    "gpu_birch.host.merge_reduce": ["MergeReduceSummary"],
}

_FORMAT_1_PARTLY_READ = "-1"  # Stored as the modification time of a file that was not read to its end.
_FORMAT_2_DISTINCTIVE_ROWS = 32

Header = dict[str, Any]


def migrate_header(header: Header, version: int, arrays: dict[str, np.ndarray]) -> Header:
    """Return the header of a model file or pickle in the current format. `arrays` may be empty."""
    if version < 2 and header.get("notes"):
        header = header | {"notes": _migrate_format_1_notes(header["notes"])}
    if version < 3 and "stream" in header:
        header = _migrate_format_2_header(header, arrays) | {"centers_are_balanced": False}
    return header


def migrate_stream(stream: Header, arrays: dict[str, np.ndarray]) -> tuple[Header, dict[str, np.ndarray]]:
    """Return a stream's header and arrays in the current format. Format 1 pickles store no version."""
    if "reach" in stream["summary"]:
        values, arrays = _migrate_format_1_bico(stream["summary"], arrays)
        stream = stream | {"summary": values}
    if "sample_rows" in arrays:
        arrays = _migrate_format_2_sample(arrays)
    return _add_stream_defaults(stream), arrays


def _migrate_format_2_sample(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Encode each sampled row (floats in format 2) as a 16-bit offset from its node's reference."""
    arrays = dict(arrays)
    rows, references = arrays.pop("sample_rows"), arrays["references"]
    if not np.isfinite(rows).all():
        raise ValueError(f"array 'sample_rows' must be finite, got {rows[~np.isfinite(rows)][0]}")
    # The summary rejects invalid nodes, and the exponents of offsets that are too large.
    offsets = references.take(arrays["sample_nodes"].astype(np.intp) - 1, axis=0, mode="clip")
    with np.errstate(all="ignore"):
        np.subtract(rows, offsets, out=offsets)
        magnitudes = np.maximum(offsets.max(axis=1), -offsets.min(axis=1))
        exponents = np.frexp(np.maximum(magnitudes, 2**14 * np.finfo(offsets.dtype).tiny))[1] - 15
        np.rint(np.ldexp(offsets, -exponents[:, None], out=offsets), out=offsets)
        codes = np.minimum(offsets, 2**15 - 1, out=offsets).astype(np.int16)
    return arrays | {"sample_codes": codes, "sample_exponents": exponents.astype(np.int16)}


def _migrate_format_1_bico(
    values: Header, arrays: dict[str, np.ndarray]
) -> tuple[Header, dict[str, np.ndarray]]:
    """Migrate BICO from format 1, which has no sample, no sibling outlier rule, and depth-derived radii."""
    max_float, parents = np.finfo(float).max, arrays["parents"]
    squared_radii = np.zeros(len(parents) + 1)
    with np.errstate(all="ignore"):  # Invalid values, like invalid parents, are rejected by the summary.
        squared_radii[0] = np.divide(values["threshold"], 16 * values["unit_weight"])
    for node, parent in enumerate(parents.tolist(), 1):
        squared_radii[node] = squared_radii[min(parent, node)] / 2
    new_values = {
        "multiple": values["reach"],
        "excess": values["detour"],
        "max_excess": values["max_detour"],
        "sample_bound": None,
    }
    new_arrays = {
        "radii2": np.minimum(squared_radii, max_float),
        "widest": np.full(len(squared_radii), max_float / 8),
        "sample_rows": arrays["references"][:0],
        "sample_keys": np.empty(0),
        "sample_weights": np.empty(0),
        "sample_nodes": np.empty(0, np.uint32),
    }
    return values | new_values, arrays | new_arrays


def _add_stream_defaults(stream: Header) -> Header:
    """Add the keys that formats 1 and 2 lack."""
    settings = stream["settings"]
    defaults = {
        "scale": None,
        "initial_n_clusters": settings.get("min_size") or settings.get("k") or 0,
        "initial_budget": settings["budget"],
    }
    return defaults | stream | {"settings": {"sample_size": 0} | settings}


def migrate_pickle(state: dict[str, Any]) -> tuple[Header, dict[str, np.ndarray]] | None:
    """Remove the fitted state from an unpickled estimator's `state`, and return it in the current format."""
    if "_stream" in state:
        version, header, arrays = 1, *_convert_format_1_attributes(state)
    elif "model_file" in state:
        version, header, arrays = state.pop("model_file")
    else:
        return None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This pickle has format version {version}: upgrade gpu_birch to open it. This release reads "
            f"versions up to {FORMAT_VERSION}."
        )
    return migrate_header(header | {"params": state}, version, arrays), arrays


def _convert_format_1_attributes(state: dict[str, Any]) -> tuple[Header, dict[str, np.ndarray]]:
    """Convert a format 1 pickle's `state`, which stores attributes instead of a header and arrays."""
    stream, arrays = state.pop("_stream").to_state()
    solved, solved_for, inertia = (state.pop(name, None) for name in ("_assigner", "_solved_for", "_inertia"))
    is_current = solved is not None and solved_for == (stream["summary"]["n_rows"], state["n_clusters"])
    if (subcluster_labels := getattr(solved, "subcluster_labels", None)) is None:
        arrays |= {} if solved is None else {"centers": solved.centers}
    elif is_current:
        arrays["subcluster_labels"] = subcluster_labels
    if "labels_" in state:
        arrays["labels"] = state.pop("labels_")
    row_count, rows = state.pop("_last_chunk", None) or (None, None)
    if row_count == stream["summary"]["n_rows"]:
        arrays["last_chunk_rows"] = rows
    header = {
        "stream": stream,
        "feature_names": state.get("feature_names_in_"),
        "centers_are_current": is_current,
        "centers_rows": solved_for and solved_for[0],
        "inertia": inertia,
        "notes": {},
    }
    return header, arrays


def _migrate_format_2_header(header: Header, arrays: dict[str, np.ndarray]) -> Header:
    """Move the command line's segments from the notes into `provenance`."""
    if not (stream := header["stream"]):
        return header | {"provenance": None}
    notes = dict(header.get("notes") or {})
    segments = notes.pop("cli_segments", [])
    if run := "cli_files" in notes and notes["cli"]["run"]:
        run = {key: value for key, value in run.items() if key != "earlier_segments"}
        notes["cli"] = notes["cli"] | {"run": run | {"output_checksum": None}}
    row_count = stream["summary"]["n_rows"]
    is_from_files = bool(notes.get("cli_files") or run) and not (run and PIPE_FINGERPRINT in run["inputs"])
    # The history contains timings, so only copies of one model have the same id.
    stream_id = hash_values(stream["seed"], row_count, arrays.get("history", np.empty(0)).tobytes())
    provenance = {
        "stream_ids": [stream_id],
        "file_row_count": row_count if is_from_files else 0,
        "repeated_row_count": 0,
        "mode": 0o777,
        "group_id": None,
        "segments": [
            {
                "row_count": length,
                "first_row_hash": first_row_hash,
                "feature_checksum": checksum,
                "row_checksum": None,
                "schema_hash": None,
                "path_hash": None,
                "is_distinctive": length >= _FORMAT_2_DISTINCTIVE_ROWS,
                "window_hashes": window_hashes,
            }
            for length, first_row_hash, checksum, window_hashes in segments
        ],
    }
    stream = _add_stream_defaults(stream)
    if isinstance(n_clusters := header["params"].get("n_clusters"), int | np.integer):
        stream["initial_n_clusters"] = max(stream["initial_n_clusters"], int(n_clusters))
    return header | {"stream": stream, "notes": notes, "provenance": provenance}


def _migrate_format_1_notes(notes: Any) -> Any:
    """Replace the command line's paths by hashes, and move the last run's counts to top-level lists."""
    old = notes.get("cli") if isinstance(notes, dict) else None
    if not isinstance(old, dict) or not {"features", "files", "run"} <= set(old):
        return notes
    run = old["run"] and dict(old["run"])
    settings = run["settings"] if run else {}
    skipped = {"(of unknown cause)": run["skipped_rows"]} if run and run["skipped_rows"] else {}

    def compute_fingerprint(file: list[Any]) -> str:
        path, size, modified, checksum = file
        if path == "-":
            return PIPE_FINGERPRINT
        return compute_file_fingerprint(path, size, modified, checksum, settings.get("dataset"))

    if run:
        earlier = {(_get_file_name(path), *rest) for path, *rest in run.pop("earlier_files")}
        run["known_rows"] = [
            ALL_ROWS if (_get_file_name(path), *rest) in earlier else 0 for path, *rest in run["inputs"]
        ]
        run["inputs"], run["skipped_by_column"] = list(map(compute_fingerprint, run["inputs"])), skipped
    return notes | {
        "cli": {"features": old["features"], "run": run},
        "cli_files": [
            compute_fingerprint(file) for file in old["files"] if str(file[2]) != _FORMAT_1_PARTLY_READ
        ],
        "cli_format_1_files": [
            [hash_values(path), hash_values(_get_file_name(path)), size, str(modified), checksum]
            for path, size, modified, checksum in old["files"]
        ],
        "cli_weight_columns": list(filter(None, [settings.get("weight_column")])),
        "cli_skipped": list(map(list, skipped.items())),
    }


def _get_file_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]
