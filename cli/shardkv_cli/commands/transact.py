"""`transact`."""

from contextlib import closing

import click

from shardkv_cli.commands.rows import described, shown_row
from shardkv_cli.session import Session, print_json, with_session
from shardkv_cli.terminal import counted, note
from shardkv_proto.errors import TAKEN, ConditionFailed, Error, InvalidRequest, NotFound


@click.command()
@click.argument("path", metavar="FILE", type=click.Path(allow_dash=True))
@click.option("--encoding", default="utf-8", metavar="NAME", help="[default: UTF-8]")
@click.option(
    "--request-id", metavar="ID", help="Repeat a transaction of unknown outcome, to apply it once."
)
@with_session
def transact(session: Session, path: str, encoding: str, request_id: str | None) -> None:
    """Apply writes to any tables, all or none.

    Each line of FILE, or of standard input for -, is a JSON object. It has "op" (put, update,
    delete or check), "table", "row" for a put or else "key", and any options of the Python call.
    Exits with 4 if a condition fails.

    \b
    Example:
      shardkv transact - <<'END'
      {"op": "update", "table": "stock", "key": "mug", "add": {"left": -1}, "where": "left>=1"}
      {"op": "put", "table": "orders", "row": {"id": 17, "sku": "mug"}, "if_absent": true}
      END
    """
    from shardkv_cli.files.formats import open_reader
    from shardkv_cli.files.readers import ReadOptions
    from shardkv_cli.files.source import open_source
    from shardkv_cli.transactions import Added, add_write

    places: list[str] = []
    added: list[Added] = []
    try:
        with (
            session.db.transaction(request_id=request_id) as transaction,
            open_source(path, encoding) as source,
            closing(open_reader(source, ReadOptions(format="jsonl")).records()) as records,
        ):
            for place, record in records:
                places.append(f"{source.name}, {place}")
                try:
                    added.append(add_write(session.db, transaction, record))
                except (InvalidRequest, NotFound) as error:
                    raise type(error)(f"{places[-1]}: {error}") from None
            if not added:
                raise InvalidRequest(f"{source.name} is empty: give a JSON object for each write")
    except Error as error:
        if error.index is None:
            raise
        place, write = places[error.index], added[error.index]
        row = error.row if isinstance(error, ConditionFailed) else None
        try:
            if isinstance(error, ConditionFailed):
                write.filter.check_row(row or {})
        except InvalidRequest as mistake:
            raise InvalidRequest(f"{place}: {mistake}") from None
        if session.json and isinstance(error, ConditionFailed | NotFound):
            found = described(write.schema, row) if row else {"row": None}
            is_taken = isinstance(error, ConditionFailed) and error.code == TAKEN
            print_json({"index": error.index, **({"code": TAKEN} if is_taken else found)})
        shown = f"; it is {shown_row(write.schema, row)}" if row else ""
        raise type(error)(f"{place}: {error}{shown}; nothing was written") from None
    if session.rows_as_json:
        print_json({"version": transaction.version})
    else:
        note(f"committed {counted(len(added), 'operation')} as version {transaction.version}")
