from shardkv_proto.encoding.rows import encode_row, stored_row
from shardkv_proto.operations import UNCONDITIONAL, Kind


def load_a_row(db, table, record=None):
    """Send what a restore would. Returns the outcome, or the error."""
    position, body = encode_row(table.schema, {"id": 0})

    dispatcher = db._driver.connection().dispatcher

    async def load():
        draft = (position, Kind.LOAD, stored_row(99, body), UNCONDITIONAL)
        return await dispatcher.write_many(record or table.record, [draft])

    return db._driver.run(load())[0]
