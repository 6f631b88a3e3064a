import json
import re
import shlex
import subprocess
import time
from datetime import datetime, timedelta
from html.parser import HTMLParser
from importlib.resources import files
from pathlib import Path

import pytest

import shardkv_router
from tests.advisor import cases
from tests.cli.running import Shell
from tests.waiting import wait_until

FLIGHTS = files("shardkv_cli") / "nycflights13" / "flights.csv.gz"
NOWHERE = Shell()


@pytest.fixture
def sh(cluster, name):
    return Shell(name, SHARDKV_CLUSTER=cluster.address)


def paste(sh, advice):
    """Bash reads each command, and any plan that it makes is approved."""
    for command in advice["recommendation"]["commands"]:
        assert "--approve" not in command
        script = 'shardkv() { printf "%s\\0" "$@"; }; ' + command
        words = subprocess.check_output(["bash", "-c", script]).decode().split("\0")[:-1]
        output = sh.run(shlex.join(words)).stdout
        if approval := re.search(r"shardkv (rebalance approve \d+)", output):
            sh.run(f"{approval[1]} --wait")


def create_and_load(sh, path, patterns):
    """Also checks that the rows land as predicted."""
    advice = sh.json(f"advise {path} {patterns} --name T --nodes 3")
    paste(sh, advice)
    salted = [salt["key"] for salt in sh.json("table show T")["salted"]]
    assert salted == [salt["key"] for salt in advice["recommendation"]["salt"]]
    assert sh.json(f"import T {path}")["rows"] == advice["rows"]
    predicted = advice["candidates"][0]

    def counted():
        partitions = sh.json("partitions T")
        return sum(p["rows"] or 0 for p in partitions) == advice["rows"] and partitions

    partitions = wait_until(counted)
    total = sum(p["bytes"] for p in partitions)
    shares = [p["bytes"] / total for p in partitions]
    assert shares == pytest.approx(predicted["partition_shares"], abs=0.01)
    nodes = {p["primary"] for p in partitions}
    led = [sum(p["bytes"] for p in partitions if p["primary"] == node) / total for node in nodes]
    assert max(led) == pytest.approx(predicted["data_share"], abs=0.03)
    return advice["recommendation"]


@pytest.mark.parametrize(
    ("rows", "patterns"),
    [
        (cases.uneven_readings, "--scan sensor:at"),
        (cases.feed, "--scan user:at=5 --lookup id --unique id"),
        (cases.catalogue, "--lookup id --filter category --filter colour,price"),
        (cases.files, "--lookup id --filter owner"),
    ],
)
def test_the_commands_run_and_the_rows_land_as_predicted(sh, tmp_path, rows, patterns):
    create_and_load(sh, cases.write_csv(tmp_path / "rows.csv", rows(1200)), patterns)


def test_the_flights(sh):
    chosen = create_and_load(sh, FLIGHTS, "--scan carrier,flight:time_hour")
    assert (chosen["hash"], chosen["sort"]) == (["carrier", "flight"], ["time_hour"])


def test_flights_by_carrier_need_more_than_the_hour_to_tell_them_apart():
    advice = NOWHERE.json(f"advise {FLIGHTS} --scan carrier:time_hour --filter tailnum --null NA")
    chosen = advice["recommendation"]
    assert (chosen["hash"], chosen["sort"]) == (["carrier"], ["time_hour", "flight"])
    assert [(index["on"], index["scope"]) for index in chosen["indexes"]] == [
        (["tailnum"], "global")
    ]


def test_odd_values_survive_as_split_points(sh, tmp_path):
    sensors = ["-a", 'b,"c"', "it's $HOME\té ;"]
    rows = ({"the sensor": sensors[n % 3], "at": cases.moment(n // 3)} for n in range(400))
    create_and_load(
        sh, cases.write_csv(tmp_path / "rows.csv", rows), "--scan the_sensor:at --expected-size 1GB"
    )
    assert [p["start"] for p in sh.json("partitions T")[1:]] == [[each] for each in sensors[1:]]


def test_commands_with_awkward_names_and_keys_run_as_pasted(sh, db, name, tmp_path):
    names = ["-who's", "$(when) *", "a.b", "%", 'né;e "x"', "!!"]
    rows = (
        dict(
            zip(
                names,
                ["-1 \n`x`" if n % 2 else f"u{n}", cases.moment(n), f"e{n}", *"xyz"],
                strict=True,
            )
        )
        for n in range(300)
    )
    patterns = ["--scan", f"{names[0]}:{names[1]}=99", "--unique", names[2]]
    patterns += [word for each in names[3:] for word in ("--filter", each)]
    chosen = create_and_load(sh, cases.write_csv(tmp_path / "rows.csv", rows), shlex.join(patterns))
    assert [salt["key"] for salt in chosen["salt"]] == [["-1 \n`x`"]]
    table = db.table(name)
    queries = zip(chosen["indexes"], ["e7", *"xyz"], strict=True)
    assert [table.query_count(i["name"], prefix=value) for i, value in queries] == [
        1,
        300,
        300,
        300,
    ]


@pytest.fixture
def posts(db, name):
    table, rows = db.create_table(name, hash="id:str"), list(cases.feed(600))
    table.put_many(rows)
    table.update(rows[0]["id"], add={"likes": 1})
    assert db.verify(name).ok  # So every copy has the rows, for the advisor's stale reads.
    return table


def test_a_live_table_is_kept_where_its_indexes_serve(sh, posts):
    posts.create_index("recent", on="user:str,at:timestamp", scope="global", by="hash")
    advice = sh.json("advise --table T --scan user:at:desc=99 --filter user --changes ''")
    assert advice["recommendation"]["commands"] == []
    assert advice["recommendation"]["summary"][0] == "Keep the table as it is."
    reach = advice["candidates"][0]["reach"]
    assert [(r["index"], r["reverse"]) for r in reach] == [("recent", True), ("recent", False)]


def test_a_field_that_the_history_shows_changing_is_in_no_key(sh, posts):
    advice = sh.json("advise --table T --scan user:likes:desc=99 --changes ''")
    assert not any("likes" in c["hash"] + c["sort"] + c["range"] for c in advice["candidates"])
    assert any("likes" in each and "history shows" in each for each in advice["warnings"])
    (command,) = advice["recommendation"]["commands"]
    assert "--on user:str,likes:int:desc" in command


def test_a_live_key_gains_fields_only_on_the_word_that_they_never_change(sh, posts):
    unsure = sh.json("advise --table T --scan user:at=9")
    assert unsure["recommendation"]["hash"] == ["id"]
    assert any("cannot know" in each and "1 update in" in each for each in unsure["warnings"])
    paste(sh, sh.json("advise --table T --scan user:at=9 --changes likes"))
    shown = sh.run("table show T").stdout
    assert "user:str" in shown
    assert "at:timestamp:desc" in shown
    id = next(cases.feed())["id"]
    sh.run(f"put T other 2024-01-01T00:00:00Z {id} likes=0", exits=4)  # The old key stays unique.


def test_a_live_table_with_a_rising_key(sh, db, name):
    table = db.create_table(name, range="at:timestamp,sensor:str")
    rows = list(cases.readings(2000))
    for start in range(0, len(rows), 40):
        table.put_many(rows[start : start + 40])
        time.sleep(0.01)  # Writes within 50 ms of each other count as one, with no order.
    assert db.verify(name).ok  # So every copy has the rows, for the advisor's stale reads.
    advice = sh.json("advise --table T --scan sensor:at --expected-size 1TB")
    assert "lookup" not in sh.run("advise --table T").stdout  # Its own reads are not the table's.
    (command,) = advice["recommendation"]["commands"]
    assert re.match(rf"shardkv table rekey {name} --(range|hash) sensor:str.*at:timestamp", command)
    paste(sh, advice)
    assert (
        db.table(name).record.partitioning.split_bytes
        == advice["recommendation"]["partitions"]["split_bytes"]
        > 64_000_000
    )
    assert sh.json("scan T s7 --count") == 50
    assert [c["name"] for c in advice["columns"] if c["monotonic"]] == ["at"]
    assert not any("a guess" in warning for warning in advice["warnings"])


def test_a_live_table_that_is_well_keeps_its_key(sh, db, name):
    table, rows = db.create_table(name, hash="id:str"), list(cases.files(500))
    table.put_many(rows)
    assert db.verify(name).ok  # So every copy has the rows, for the advisor's stale reads.
    table.get_many(row["id"] for row in rows)
    advice = sh.json("advise --table T")
    assert advice["recommendation"]["commands"] == []
    assert advice["candidates"][0]["reach"][0]["pattern"] == "lookup id"


def test_a_live_table_is_never_keyed_by_what_is_unique_by_luck(sh, db, name):
    table = db.create_table(name, hash="id:int")
    table.put_many({"id": id, "score": id * 7919 % 1000} for id in range(500))
    assert db.verify(name).ok  # So every copy has the rows, for the advisor's stale reads.
    advice = sh.json("advise --table T --lookup score --changes ''")
    assert all("id" in c["hash"] + c["sort"] + c["range"] for c in advice["candidates"])
    paste(sh, advice)
    db.table(name).put({"id": 500, "score": 0})
    assert db.table(name).count() == 501


def test_a_counter_table_gets_no_advice_that_it_would_refuse(sh, db, name):
    db.create_table(name, counters="id:str").update("home", add={"hits": 1})
    assert "shardkv hot" in sh.error("advise --table T --lookup hits")


def test_json_lines_from_a_pipe_with_times_as_text():
    lines = (json.dumps(row, default=str) for row in cases.posts(500))
    advice = NOWHERE.json("advise - --scan user:at", input="\n".join(lines))
    assert advice["recommendation"]["commands"][0] == (
        "shardkv table create data --hash user:str --sort at:timestamp:desc,id:int"
    )


def test_the_report_and_the_terminal_keep_text_as_text(tmp_path):
    markup = "<script>alert(1)</script>"
    rows = ({"id": n, "<img src=x>": markup, "c": "\x1b[2J"} for n in range(50))
    path, report = cases.write_csv(tmp_path / "rows.csv", rows), tmp_path / "report.html"
    result = NOWHERE.run(f"advise {path} --filter '<img src=x>=1' --report {report}")
    assert "\x1b" not in result.output
    assert result.stdout.startswith("Recommendation for rows\n  Spread the rows")
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(report.read_text())
    assert {"svg", "rect"} <= tags
    assert not tags & {"script", "img", "link", "src", "href"}
    assert any(markup in text for text in texts)


def test_ids_that_a_spreadsheet_wrote_with_a_point_are_ints(sh, tmp_path):
    rows = ({"id": float(n * 7 % 100), "price": float(n)} for n in range(100))
    path = cases.write_csv(tmp_path / "rows.csv", rows)
    create, index = create_and_load(sh, path, "--lookup id --filter price")["commands"]
    assert ("id:int" in create, "price:float" in index) == (True, True)


def test_no_advice_of_a_router_approves_its_own_plan():
    sources = list(Path(shardkv_router.__file__).parent.rglob("*.py"))
    assert any(path.name == "hotspots.py" for path in sources)
    assert [path for path in sources if re.search(r"--approve(?!-)", path.read_text())] == []


def test_bad_input(tmp_path):
    path = cases.write_csv(tmp_path / "rows.csv", cases.files(5))
    assert "either" in NOWHERE.error("advise")
    assert "would replace" in NOWHERE.error(f"advise {path} --report {path}")
    assert "no rows" in NOWHERE.error("advise -", input="a,b\n")
    assert "no row has a value" in NOWHERE.error("advise - --scan b:a", input="a,b\n1,\n2,\n")
    assert "--null NA" in NOWHERE.error("advise - --filter b", input="a,b\nx,1\ny,2\nz,NA\n")


@pytest.mark.parametrize("spelling", ["%d/%m/%Y %H:%M", "%Y/%m/%d %H:%M", "%b %d, %Y %H:%M"])
def test_text_in_json_is_read_as_the_times_and_numbers_that_it_spells(spelling):
    rows = [
        {
            "at": f"{datetime(2024, 1, 5) + timedelta(hours=n):{spelling}}",
            "price": f"{n}.5",
            "step": str(n),
            "zip": f"{n:05}",
        }
        for n in range(300)
    ]
    content = "\n".join(map(json.dumps, rows))
    advice = NOWHERE.json("advise - --scan at --scan step --filter price,zip", input=content)
    assert [(column["type"], column["monotonicity"]) for column in advice["columns"]] == [
        (kind, 1) for kind in ("timestamp", "float", "int", "str")
    ]
    error = NOWHERE.error("advise - --filter price", input='{"price": "n/a"}\n' + content)
    assert re.search("line 1: .*--null n/a", error)
