"""An option that could have no effect, or select nothing, is refused."""

import pytest


@pytest.mark.parametrize("by", ["range", "hash"])
def test_a_local_index_has_no_placement(kv, by):
    assert "--global" in kv.error(f"index create T by_a --on a:str --local --by {by}")


@pytest.mark.parametrize("fields", ["''", "a,,b"])
def test_a_field_has_a_name(kv, fields):
    assert "--fields" in kv.error(f"scan T --fields {fields}")
