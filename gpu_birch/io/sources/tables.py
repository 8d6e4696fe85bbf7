"""Directories with a manifest of their current files: lakehouse tables and saved Hugging Face datasets."""

import json
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote

from gpu_birch.io.errors import InputError, import_optional_library, wrap_input_errors
from gpu_birch.io.sources.downloads import open_binary
from gpu_birch.io.sources.paths import AnyPath, Url, parse_path

# A table directory contains at least one of these entries.
MARKERS = ("_delta_log", ".hoodie", "metadata", "dataset_info.json", "_versions")
# With any other feature, such as deletion vectors, the data files differ from the table's rows.
_SUPPORTED_DELTA_FEATURES = {
    "timestampNtz",
    "timestampWithoutTimezone",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}


def list_current_files(directory: AnyPath, names: Collection[str]) -> list[AnyPath] | None:
    """Return a table's current data files, or None if `directory`, with entries `names`, is not a table."""
    if "_delta_log" in names:
        return _list_delta_files(directory)
    if ".hoodie" in names:
        raise _make_export_error(directory, "a Hudi table")
    if directory.suffix == ".lance" or (
        "_versions" in names and _has_entry(directory / "_versions", ".manifest")
    ):
        raise _make_export_error(directory, "a Lance table")
    if "metadata" in names and _has_entry(directory / "metadata", ".metadata.json"):
        raise _make_export_error(directory, "an Iceberg table")
    return _list_hugging_face_files(directory) if "dataset_info.json" in names else None


def _has_entry(directory: AnyPath, name_part: str) -> bool:
    return directory.is_dir() and any(name_part in path.name for path in directory.iterdir())


def _make_export_error(directory: AnyPath, table_type: str) -> InputError:
    return InputError(
        f"{directory} is {table_type}, so its data files may differ from its current rows: "
        "export the rows to Parquet, or pass its library's record batches to fit in Python"
    )


def _list_delta_files(directory: AnyPath) -> list[AnyPath]:
    import pyarrow as pa

    deltalake = import_optional_library("deltalake", "delta", f"the Delta table {directory}")
    with (
        directory.translate_errors()
        if isinstance(directory, Url)
        else wrap_input_errors(str(directory), "a Delta table")
    ):
        table = deltalake.DeltaTable(directory.address if isinstance(directory, Url) else directory)
        protocol, metadata = table.protocol(), table.metadata()
        add_actions = pa.table(table.get_add_actions(flatten=True))
    features = set(protocol.reader_features or []) - {"columnMapping"}
    if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
        features.add("columnMapping")
    if unsupported_features := features - _SUPPORTED_DELTA_FEATURES:
        raise _make_export_error(
            directory, f"a Delta table with {' and '.join(sorted(unsupported_features))}"
        )
    if not len(add_actions):
        raise InputError(f"{directory} is a Delta table without rows, expected at least 1 data file")
    oldest_first = add_actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    uris = oldest_first["path"].to_pylist()
    # The readers take partition values from directory names.
    if any(f"{name}=" not in unquote(unquote(uri)) for name in metadata.partition_columns for uri in uris):
        raise _make_export_error(
            directory, "a Delta table whose partition values are not in its directory names"
        )
    return [_resolve_delta_uri(directory, uri) for uri in uris]


def _resolve_delta_uri(directory: AnyPath, uri: str) -> AnyPath:
    """Resolve the path of an add action, which is absolute in a shallow clone."""
    if "://" not in uri:
        return directory / unquote(uri)
    path = parse_path(uri if uri.startswith("file://") else unquote(uri))
    if getattr(path, "protocol", None) != getattr(directory, "protocol", None):
        raise _make_export_error(directory, "a Delta table that references files on another file system")
    return path


def _list_hugging_face_files(directory: AnyPath) -> list[AnyPath] | None:
    """List the data files in `directory`, excluding the cache-*.arrow files that `Dataset.map` writes."""
    if (state_path := directory / "state.json").is_file():
        with (
            wrap_input_errors(str(state_path), "the manifest of a Hugging Face dataset"),
            open_binary(state_path) as file,
        ):
            return [directory / Path(entry["filename"]).name for entry in json.load(file)["_data_files"]]
    arrow_files: list[AnyPath] = [path for path in directory.iterdir() if path.suffix == ".arrow"]
    data_files = [path for path in arrow_files if not path.name.startswith("cache-")]
    return sorted(data_files, key=str) if 0 < len(data_files) < len(arrow_files) else None
