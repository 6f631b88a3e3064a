"""What a table's handle is in both clients, apart from how it waits."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic

from shardkv.internal.models import Model
from shardkv.values import R, Row, row_of
from shardkv_proto.errors import ConditionFailed, Error, InvalidRequest, ModelMismatch
from shardkv_proto.operations import Outcome
from shardkv_proto.records import Table


def _instance(model: Model[R], stored: bytes) -> R:
    return model.load(row_of(stored))


class Handle(Generic[R]):
    def __init__(self, record: Table, warnings: list[str], model: Model[R] | None) -> None:
        self.name = record.name
        self.schema = record.schema
        self.record = record  # As it was when this handle was made.
        self.warnings = warnings  # What the controller had to say about creating it.
        self._model = model
        row: Callable[[bytes], Any] = partial(_instance, model) if model else row_of
        self._row: Callable[[bytes], R] = row

    def __repr__(self) -> str:
        return f"<Table {self.name} ({', '.join(map(str, self.schema.columns))})>"

    def _fields(self, row: Any) -> Mapping[str, Any]:
        return self._model.dump(row) if self._model else row

    def _old_row(self, outcome: Outcome) -> R | None:
        return self._row(outcome.detail.old) if outcome.detail else None

    def _outcome(self, result: Outcome | Error) -> Outcome:
        if not isinstance(result, Error):
            return result
        self._give_model(result)
        raise result

    def _give_model(self, error: Error) -> None:
        """Make the row that failed a condition an instance."""
        if isinstance(error, ConditionFailed) and isinstance(error.row, Row) and self._model:
            try:
                error.row = self._model.load(error.row)
            except ModelMismatch as mismatch:  # That nothing was written matters more.
                error.add_note(str(mismatch))

    def _whole_rows(self, options: Mapping[str, Any]) -> None:
        """A model would fill in its defaults for the fields left out, as if they were stored."""
        if self._model and options.get("fields") is not None:
            raise InvalidRequest(
                "a model needs whole rows: to use `fields`, open the table with no model"
            )
