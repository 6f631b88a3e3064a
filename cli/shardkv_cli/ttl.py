"""`table alter --ttl`: saying what happens to the rows that are stored, and asking first."""

from shardkv.internal.ttl import TtlPreview
from shardkv_cli.session import Session, print_json
from shardkv_cli.terminal import confirm, counted, note
from shardkv_proto.encoding.expiry import NEVER, format_ttl, ttl_ms_of
from shardkv_proto.encoding.shell import command_line


def alter_ttl(session: Session, name: str, ttl: str, existing: bool, yes: bool) -> None:
    ttl_ms = ttl_ms_of(ttl)
    ttl = "never" if ttl_ms == NEVER else format_ttl(ttl_ms)
    if existing and not yes:
        _ask(name, ttl, session.db.preview_ttl(name, ttl))
    try:
        session.db.set_ttl(name, ttl, existing=existing)
    except KeyboardInterrupt:
        note("note: if the change has begun, it goes on; `shardkv table show` says whether it has")
        raise
    if session.json:
        print_json({"name": name, "ttl": None if ttl_ms == NEVER else ttl, "existing": existing})
    lifetime = "never expire" if ttl_ms == NEVER else f"expire after {ttl}"
    note(f"rows that are put in table {name} from now on {lifetime}")
    if existing:
        since = "" if ttl_ms == NEVER else ", counted from their last write"
        note(f"so do the rows already there{since}, unless they have an expiry of their own")
    else:
        again = command_line("table", "alter", name, options=["--ttl", ttl, "--existing"])
        note(f"the rows already there keep the expiry they have, if any; to change it: {again}")
    if field := session.current_table(name).record.ttl_field:
        note(f"a row with a time in {field!r} still expires at that time")


def _ask(name: str, ttl: str, rows: TtlPreview) -> None:
    if ttl == "never":
        action = f"stop {counted(rows.changed, 'row')} of table {name!r} from expiring"
    else:
        action = (
            f"delete {counted(rows.deleted, 'row')} of table {name!r} now (last written over {ttl} "
            f"ago), and let {rows.changed:,} more expire within {ttl}"
        )
    confirm(action + (f", leaving {rows.unchanged:,} unchanged" if rows.unchanged else ""))
