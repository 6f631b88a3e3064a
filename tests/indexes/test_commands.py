import pytest

from tests.cli.running import Shell


@pytest.fixture
def sh(cluster, name):
    shell = Shell(name, SHARDKV_CLUSTER=cluster.address)
    shell.run("table create T --hash shop:str,n:int --sort id:int --partitions 3")
    return shell


def test_indexes_are_made_queried_and_dropped(sh):
    sh.run("put T a -1 1 colour=red price:=9.5")
    assert "sync" in sh.run("index create T by_colour --on colour:str,price:float --local").stderr
    made = sh.json("index create T by_price --on price:float:desc --global --async")
    assert (made["state"], made["by"], made["asynchronous"]) == ("ready", "range", True)
    sh.run("put T a -1 2 colour=red price=-3")  # Indexed, and so a number.
    sh.run("put T b 0 3 colour=red")
    sh.run("update T b 0 3 --set price=20")

    def ids(words):
        return [row["id"] for row in sh.rows(f"query T {words}")]

    assert ids("by_price --wait") == [3, 1, 2]
    assert ids("by_price -3") == [2]
    assert ids("by_colour red --gte -3 --lt 20 --reverse") == [1, 2]
    assert ids("by_colour red --within a -1 --where 'id>0'") == [2, 1]
    assert sh.json("query T by_colour red --count") == 3
    assert sh.json("query T by_colour --within b 0 --explain") == {"partitions": 1, "nodes": 1}
    first = sh.run("query T by_colour red --limit 2 --fields id")
    assert ids(f"by_colour red --cursor {first.stderr.split()[-1]}") == [3]

    for command in ("index list T", "status", "table show T"):
        shown = sh.run(command).stdout
        assert "every acknowledged write is found" in shown
        assert "shortly after" in shown
    assert [info["pending"] for info in sh.json("index list T")] == [0, 0]
    assert sh.json("index verify T by_price")["entries"] == 3
    assert sum(each["rows"] for each in sh.json(f"partitions {sh.table}/by_price")) == 3
    sh.run("index drop T by_price")
    assert "no index 'by_price'" in sh.error("query T by_price", exits=3)


def test_mistakes_are_explained(sh):
    sh.run("put T a 1 1 size=big")
    assert "--local or --global" in sh.error("index create T i --on size:int")
    assert "row ('a', 1, 1)" in sh.error("index create T i --on size:int --local")
    assert "row ('a', 1, 1)" in sh.run("index list T").stderr
    sh.run("index create T h --on age:int --global --by hash")
    assert "already" in sh.error("index create T h --on age:int --local", exits=4)
    assert "--by range" in sh.error("query T h --gt 1")
    assert "not a whole number" in sh.error("put T a 1 1 age=old")
    assert "index 'h' takes int in field 'age'" in sh.error("put T a 1 1 age:=true")
    assert "2 values" in sh.error("query T h 1 2")


def test_paths_and_elements_are_indexed(sh):
    sh.run("index create T by_tag --on 'tags[]:str,price:decimal' --global")
    sh.run("index create T by_size --on attrs.size:int --local")
    sh.run("""put T a 1 1 'tags:=["red","sale"]' price=19.90 'attrs:={"size":3}'""")
    sh.run("""put T a 1 2 'tags:=["sale"]' price=5""")
    assert [row["id"] for row in sh.rows("query T by_tag sale --lte 19.9")] == [2, 1]
    assert sh.json("query T by_tag --count") == 2
    assert sh.json("query T by_size 3 --count") == 1
    sh.run("update T a 1 1 --set attrs.size=4")  # Text is read as the index's type here too,
    sh.run("put T b 1 4 attrs.size=4")  # and in a top-level field of that name.
    assert sh.json("query T by_size 4 --count") == 2
    assert sh.json("index verify T by_tag")["entries"] == 3
    assert "takes a list or set in field 'tags', not str" in sh.error("put T a 1 3 tags=red")
