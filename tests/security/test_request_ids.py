"""A request id is no secret: whoever repeats one is shown nothing of a table that is not theirs."""

from contextlib import closing

import pytest

from shardkv import F
from shardkv.internal.retry import parse_name
from shardkv_proto.operations import Status
from shardkv_proto.requests import Commits, Request
from shardkv_proto.transactions import Commit
from tests.transactions import steps


@pytest.mark.parametrize("condition_fails", [False, True])
def test_a_transaction_that_began_in_a_shared_table_keeps_the_others_rows(
    secured, teams, condition_fails
):
    pay = 0 if condition_fails else 100
    with steps.answer_lost() as doubt, secured.admin.transaction() as tx:
        tx.put(teams.own, {"id": "paid"})
        tx.update(teams.other, "ada", add={"pay": 0}, where=F("pay") == pay)
    name, map = parse_name(doubt.value.request_id), secured.client_map()
    home = name.home
    question = Commits([Commit(name.request_id, name.ordinal, home.layout, home.position).encode()])
    request = Request(map.layout(home.layout).at(home.position).primary, 0, question)

    def ask(token):
        with closing(secured.session(secured.cluster.address, token)) as session:
            return session.ask(request)

    whole, limited = ask(secured.tokens["write"]), ask(teams.tokens["write"])
    if condition_fails:
        assert b"ada" in whole.details[0].old
        assert (list(limited.statuses), limited.details) == ([Status.IN_DOUBT], {})
    else:  # It tells only the version, which the shared table shows too.
        assert limited.versions == whole.versions == [teams.own.get("paid").version]
    teams.own.delete("paid")
