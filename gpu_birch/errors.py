"""Exception types that callers can catch specifically."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class InvalidRowError(ValueError):
    """An input row or its sample weight is invalid.

    Attributes
    ----------
    row : int
        The index of the row in the input.
    cause : str
        The reason why the row is invalid.
    column : int, str or None
        The name of the feature with the invalid value, or its index if features are unnamed. None if the
        cause is not a single feature.
    """

    def __init__(self, row: int, cause: str, column: int | str | None = None) -> None:
        super().__init__(row, cause, column)
        self.row, self.cause, self.column = row, cause, column

    def resolve_column_name(self, feature_names: Sequence[str] | None) -> "InvalidRowError":
        """Return this error with the column index replaced by its entry in `feature_names`."""
        if feature_names is None or not isinstance(self.column, int):
            return self
        name = feature_names[self.column]
        return InvalidRowError(
            self.row, self.cause.replace(f"column {self.column}", f"column {name!r}"), name
        )

    def __str__(self) -> str:
        return f"Input row {self.row} {self.cause}."


@contextmanager
def offset_row_errors(offset: int) -> Iterator[None]:
    """Add `offset`, a chunk's first row index, to the `row` of an InvalidRowError raised in the context."""
    try:
        yield
    except InvalidRowError as error:
        raise InvalidRowError(offset + error.row, error.cause, error.column) from None
