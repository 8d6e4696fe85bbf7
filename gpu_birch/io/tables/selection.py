"""Select the feature columns, and match them across files and against a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from gpu_birch.io.errors import InputError, format_names
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.tables.columns import Column, Kind, Schema, Template, check_width, get_column_names

# Description and remedy for each kind that may contain features but cannot be parsed.
_UNREADABLE = {
    Kind.TRUNCATED: (
        "lists that were truncated with '...' when they were saved",
        "save the table again as Parquet, or convert the arrays to Python lists before saving",
    ),
    Kind.SEQUENCES: ("number sequences in an unsupported format", "save them as lists like [0.1, 0.2]"),
    Kind.ENCODED: ("binary or encoded data that may be vectors", "decode it to lists like [0.1, 0.2]"),
    Kind.RAGGED: (
        "lists of varying length",
        "pool each list into one vector, or explode the column to one vector per row",
    ),
    Kind.UNITS: ("numbers with a unit", "remove the unit"),
}


@dataclass
class Selection:
    """The role of each column of one file."""

    schema: Schema
    features: list[Column]
    weight: Column | None
    ids: list[Column]
    excluded_columns: list[Column]  # Excluded by default, not by --exclude.
    is_default: bool = False  # Whether the features were inferred, not named by options or a model.
    passthrough_columns: dict[str, Column] = field(
        default_factory=dict
    )  # Passthrough columns by output name.
    # Columns excluded as ids, provided that they keep increasing.
    counters: list[Column] = field(default_factory=list)
    other_columns: list[Column] = field(default_factory=list)  # Columns to read into `Block.other_values`.

    @property
    def feature_count(self) -> int:
        return sum(column.width for column in self.features)

    @cached_property
    def slices(self) -> dict[Column, slice]:
        """The index range of each feature column within a row."""
        ends = accumulate(column.width for column in self.features)
        return {
            column: slice(end - column.width, end) for column, end in zip(self.features, ends, strict=True)
        }

    @property
    def numeric_columns(self) -> list[Column]:
        return self.features if self.weight is None else [*self.features, self.weight]

    @property
    def template(self) -> Template:
        return Template(
            self.feature_count,
            get_column_names(self.features) if self.schema.named else [],
            [column.position for column in self.features],
            len(self.schema.columns),
            any(column.kind is Kind.VECTOR for column in self.features),
        )


def could_be_features(column: Column, features: Sequence[Column]) -> bool:
    """Return whether excluding `column` by default would risk clustering the wrong `features`."""
    vector_width = sum(feature.width for feature in features if feature.kind is Kind.VECTOR)
    if column.kind in _UNREADABLE:
        return column.estimated_width >= vector_width
    return column.kind is Kind.VECTOR or (column.kind is Kind.NUMBER and not vector_width)


def is_vector_candidate(column: Column) -> bool:
    """Return whether `column` contains vectors, or unreadable values that may be vectors."""
    return column.kind is Kind.VECTOR or (column.kind in _UNREADABLE and column.kind is not Kind.UNITS)


def select_default_features(file: str, columns: Sequence[Column], advice: str) -> list[Column]:
    """Return the only vector column, or else the numeric columns. Error messages end with `advice`."""
    columns = [column for column in columns if not column.path or is_vector_candidate(column)]
    vectors = [column for column in columns if column.kind is Kind.VECTOR]
    if len(vectors) > 1:
        raise InputError(
            f"{file} has list columns {format_names(get_column_names(vectors))}: {advice} (expected at most "
            f"1 list column, got {len(vectors):,})"
        )
    for column in columns:
        if column.kind in _UNREADABLE and could_be_features(column, vectors):
            raise InputError(f"{_describe_unreadable_column(file, column)}, or {advice}")
    return vectors or [column for column in columns if column.kind is Kind.NUMBER]


def select_columns(
    schema: Schema, options: ReadOptions, id_columns: Sequence[str], model: Template | None = None
) -> Selection:
    """Select the first file's features: `options.columns`, else those of `model`, else the default."""
    weight = schema.resolve_scalar_column(options.weight_column, "--weight-column")
    ids = schema.resolve_columns(id_columns, "--id-column")
    reserved = {weight, *ids, *schema.resolve_columns(options.exclude, "--exclude")}
    if options.columns:
        features = [
            column
            for column in schema.resolve_columns(options.columns, "--columns")
            if column not in reserved
        ]
        if model and set(model_order := [schema.get_column(name) for name in model.names]) == set(features):
            features = list(filter(None, model_order))
        selection = Selection(schema, features, weight, ids, [])
    else:
        # In a file without a header, --exclude takes precedence over the model's column positions.
        can_match = schema.named or not options.exclude
        matched = _match_template(schema, model, "the model") if model and can_match else []
        if conflicts := [column for column in matched if column in reserved and column not in ids]:
            raise InputError(
                f"{format_names(get_column_names(conflicts))} is a feature of the model, "
                "so it cannot be in --exclude or --weight-column"
            )
        candidates = [column for column in schema.columns if column not in reserved]
        nested = [
            column
            for column in schema.nested_columns
            if reserved.isdisjoint([column, schema.columns[column.position]])
        ]
        features = matched or select_default_features(
            schema.file, candidates + nested, "select the features with --columns or --exclude"
        )
        used_positions = {column.position for column in features}
        excluded_columns = [
            column._replace(kind=Kind.UNUSED) if matched else column
            for column in candidates
            if column.position not in used_positions
        ]
        selection = Selection(schema, features, weight, ids, excluded_columns, is_default=not matched)
        if features and not matched and features[0].kind is not Kind.VECTOR:
            selection.counters = [column for column in excluded_columns if column.is_counter]
    _validate_selection(selection, model, "the model")
    return selection


def select_matching_columns(
    schema: Schema, options: ReadOptions, id_columns: Sequence[str], first: Selection
) -> Selection:
    """Select the columns of `first` in a later file: by name, or by position if it has no header."""
    template, reference_name = first.template, first.schema.file
    features = _match_template(schema, template, reference_name)
    if not features:
        if not template.has_vector and Kind.VECTOR not in {column.kind for column in schema.columns}:
            raise InputError(_describe_mismatch(schema, first.schema))
        selection = select_columns(schema, options, id_columns)
        _validate_selection(selection, template, reference_name)
        return selection

    weight = first.weight and _require_matching_column(schema, first.weight, reference_name)
    ids = [_require_matching_column(schema, column, reference_name) for column in first.ids]
    excluded = first.schema.resolve_columns(options.exclude, "--exclude")
    excluded += [column for column in first.excluded_columns if column.kind in (Kind.UNUSED, Kind.ID)]
    assigned = {weight, *ids, *map(schema.find_matching_column, excluded)}
    assigned |= {schema.columns[column.position] for column in features}
    excluded_columns = (
        [] if options.columns else [column for column in schema.columns if column not in assigned]
    )
    if not template.has_vector and (
        extra := [column for column in excluded_columns if could_be_features(column, [])]
    ):
        raise InputError(
            f"{schema.file} has numbers in {format_names(get_column_names(extra))}, which are not features "
            f"of {reference_name}: select the features with --columns"
        )
    selection = Selection(schema, features, weight, ids, excluded_columns, first.is_default)
    selection.counters = list(filter(None, map(schema.find_matching_column, first.counters)))
    _validate_selection(selection, template, reference_name)
    return selection


def select_passthrough_columns(
    selection: Selection, first: Selection | None, all_columns: bool
) -> dict[str, Column]:
    """Map output names to the id columns, or to all columns, in the order of the first file."""
    schema, ids = selection.schema, selection.ids
    if not all_columns:
        return (
            dict(zip(first.passthrough_columns, ids, strict=True))
            if first
            else _map_output_names(schema, ids, ids)
        )
    if schema.is_array:
        passthrough = _map_output_names(schema, ids, ids)
        passthrough["vector"] = Column("vector", 0, Kind.VECTOR, len(schema.columns))
    elif first and len(schema.columns) == len(first.schema.columns):
        reference_name = first.schema.file
        passthrough = {
            name: _require_matching_column(schema, column, reference_name)
            for name, column in first.passthrough_columns.items()
        }
    else:
        passthrough = _map_output_names(schema, schema.columns, ids)
    if first and list(passthrough) != list(first.passthrough_columns):
        raise InputError(
            f"{_describe_mismatch(schema, first.schema)}, and --all-columns requires equal columns"
        )
    return passthrough


def _map_output_names(schema: Schema, columns: list[Column], ids: list[Column]) -> dict[str, Column]:
    return {
        column.name if schema.named else "id" if [column] == ids else f"column_{column.name}": column
        for column in columns
    }


def _require_matching_column(schema: Schema, column: Column, reference_name: str) -> Column:
    if found := schema.find_matching_column(column):
        return found
    raise InputError(
        f"{schema.file} is missing the column {column.name!r} of {reference_name}. Its columns are "
        f"{format_names(get_column_names(schema.columns))}"
    )


def _describe_unreadable_column(file: str, column: Column) -> str:
    description, remedy = _UNREADABLE[column.kind]
    return f"{file}, column {column.name!r} contains {description}, such as {column.example!r}: {remedy}"


def _describe_mismatch(*schemas: Schema) -> str:
    return ", but ".join(
        f"{schema.file} has {len(schema.columns):,} columns {'with' if schema.named else 'without'} names"
        for schema in schemas
    )


def _match_template(schema: Schema, template: Template, reference_name: str) -> list[Column]:
    """Return the columns matching `template`, or [] if neither names nor positions are comparable."""
    if schema.named and template.names:
        missing = [name for name in template.names if not schema.get_column(name)]
        if missing and not template.has_vector:
            raise InputError(
                f"{schema.file} is missing {format_names(missing)}, present in {reference_name}. "
                f"Its columns are {format_names(get_column_names(schema.columns))}; "
                "select the features with --columns"
            )
        return [] if missing else list(filter(None, map(schema.get_column, template.names)))
    same_shape = not schema.named and len(schema.columns) == template.n_columns
    if same_shape and not template.has_vector:
        return [schema.columns[position] for position in template.positions]
    return []


def _validate_selection(selection: Selection, template: Template | None, reference_name: str) -> None:
    schema = selection.schema
    if not selection.features:
        ids = [column.name for column in selection.excluded_columns if column.kind is Kind.ID]
        raise InputError(
            f"{schema.file} has no numeric column to use among "
            f"{format_names(get_column_names(schema.columns))}"
            + (
                f". {format_names(ids)} is classified as an id; --columns makes it a feature"
                if ids
                else ". --columns also reads numbers that are stored as text"
            )
        )
    for column in selection.features:
        if fields := [nested.name for nested in schema.nested_columns if nested.root_name == column.name]:
            raise InputError(
                f"{schema.file}, column {column.name!r} contains objects: name its fields in --columns, "
                f"from {format_names(fields)}"
            )
        if column.kind in _UNREADABLE and column.kind is not Kind.UNITS:
            raise InputError(_describe_unreadable_column(schema.file, column))
    check_width(schema.file, selection.feature_count)
    if template and selection.feature_count != template.width:
        raise InputError(
            f"{schema.file} has {selection.feature_count:,} features, but {reference_name} has "
            f"{template.width:,}: select the features with --columns or --exclude"
        )
