"""The page in headless browsers, on a real cluster with two routers and ZooKeeper."""

import json
import re
import socket
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

import shardkv
from shardkv_deploy.testing import temporary_cluster
from shardkv_proto import access, admin
from shardkv_proto.cluster.plans import NEXT_STATES, RATE_DEFAULT, RATE_MIN
from shardkv_proto.encoding.indexes import IndexInfo
from tests.cli.running import Shell
from tests.dashboard.browser import CHROMIUM, CHROMIUM_FLAGS, FIREFOX, firefox
from tests.dashboard.sites import Site
from tests.dashboard.visits import PHONE, ask_again, button, fact, fits, repeating, visiting
from tests.waiting import wait_until

MARKUP = "<img src=x onerror=alert(1)>`b`"
PREFIX = "https://example.com/" + "shared/" * 12
NOTE_TITLES = """() => {
  window.titles = [document.title];
  const note = () => titles.push(document.title);
  new MutationObserver(note).observe(document.querySelector("title"), { childList: true });
}"""


@pytest.fixture(scope="module")
def browser():
    if not (path := CHROMIUM.path()):
        pytest.skip(CHROMIUM.missing)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def own(zookeeper):
    """Tests may break it, if they mend it."""
    chroot = f"{zookeeper.hosts}/dashboard"
    with temporary_cluster(4, 2, chroot, zones="abcd", dashboards=True) as cluster:
        with cluster.connect(timeout=60) as db:
            table = db.create_table("notes", range="id:str", split_at=[MARKUP, *"cegikmo"])
            keys = (f"{letter}{n}" for letter in "acegikmo" for n in range(40))
            table.put_many({"id": key, "text": "x" * 500} for key in keys)
        yield cluster


@pytest.fixture
def db(own):
    """Each test finds one table, and no plan that has yet to end."""
    with own.connect(timeout=60) as db:
        yield db
        for plan in db.plans():
            if NEXT_STATES[plan.state]:
                db.cancel_plan(plan.id)
        for table in db.tables():
            if table.name != "notes":
                db.drop_table(table.name)


def routers(own):
    """The controller's name, and the standby's."""
    (address,) = (router.address for router in own.wait_healthy().routers if router.controller)
    return sorted(own.names("router"), key=lambda name: own.address_of(name) != address)


def url_of(own, router):
    return f"http://127.0.0.1:{own.state.named(router).http_port}"


@pytest.fixture
def site(own, db):
    return Site(url_of(own, routers(own)[1]))


def filled(db, name, **options):
    table = db.create_table(name, hash="id:int", **options)
    table.put_many({"id": n, "email": f"{n}@example.com", "text": "x" * 500} for n in range(200))
    return table


# Traffic


def test_a_hot_key_is_found_and_stays_text_even_on_a_phone(browser, db, site):
    notes = db.table("notes")
    with (
        repeating(lambda: notes.get(MARKUP)),
        visiting(browser, site.url, color_scheme="dark", **PHONE) as page,
    ):
        expect(page.locator("h1:visible")).to_have_text("Healthy")
        expect(page.locator("#nodes h3")).to_have_text([f"Zone {zone}" for zone in "abcd"])
        expect(page.locator(".strip .from")).to_have_text(["", MARKUP, *"cegikmo"])
        expect(page.locator("#hot strong").first).to_have_text(f"notes {MARKUP}")
        heat_map, reading = page.locator("#heat-map"), page.locator("#heat-reading")
        expect(reading).to_contain_text("About")
        heat_map.press("ArrowDown")
        heat_map.press("ArrowDown")
        expect(reading.locator("bdi").first).to_have_text(MARKUP)
        box = heat_map.bounding_box()
        heat_map.tap(position={"x": box["width"] - 2, "y": box["height"] - 2})
        expect(reading).to_contain_text(re.compile(r"s ago: reads .* to the end"))
        page.get_by_text("9 partitions", exact=True).tap()
        expect(page.locator("td bdi").nth(1)).to_have_text(MARKUP)
        expect(page.locator("main img")).to_have_count(0)
        assert fits(page)


def test_long_keys_are_whole_or_else_show_the_part_that_differs(browser, db, site):
    starts = [f"{PREFIX}{word}" for word in ("apple", "berry", "cherry")]
    db.create_table("links", range="url:str", split_at=starts)
    numbers = db.create_table("numbers", hash="id:int")
    with (
        repeating(lambda: numbers.get(1234567890123456789)),
        visiting(browser, site.url, **PHONE) as page,
    ):
        expect(page.locator("#hot")).to_contain_text("numbers 1234567890123456789")
        page.get_by_label("Table", exact=True).select_option("links")
        ends = [re.compile(f"^….{{0,8}}{start.removeprefix(PREFIX)}$") for start in starts]
        expect(page.locator("#heat-keys bdi")).to_have_text(["start", *ends])
        expect(page.locator("[data-table=links] .from")).to_have_text(["", *ends])
        page.locator("[data-table=links] summary").tap()
        expect(page.locator("[data-table=links] td bdi")).to_have_text(["the start", *starts])
        assert fits(page)


def test_hot_spots_keep_their_places_and_give_each_nodes_part(browser, site):
    def spot(key):
        facts = {"kind": "read row", "table": "t", "key_text": key, "share": 0.3, "of": "reads"}
        where = {"node": "a", "nodes": {"a": 0.6, "b": 0.4}, "per_s": 9}
        return facts | where | {"advice": "Cache it.", "command": ""}

    keys = ["x", "y"]
    answers = {"GetHeat": lambda heat: heat.update(spots=list(map(spot, keys)))}
    with visiting(browser, site.url, answers=answers) as page:
        expect(page.locator("#hot strong")).to_have_text(["t x", "t y"])
        expect(page.locator("#hot li").first).to_contain_text("on a 60%, b 40%Cache it.")
        keys[:] = "zyx"
        ask_again(page)
        expect(page.locator("#hot strong")).to_have_text(["t x", "t y", "t z"])


# Tables


def test_a_table_has_its_whole_definition(browser, db, site):
    posts = db.create_table("posts", hash="user:str", sort="at:int:desc", ttl="2h", history="1h")
    posts.create_index("by_tag", on="tag:str,at:int", scope="local")
    posts.create_index("by_url", on="url:str", scope="global", unique=True)
    db.admin(admin.SetProperties(posts.record.id, tags={"team": MARKUP}))
    db.wait_for_plan(db.approve_plan(db.plan_salt("posts", "celebrity", buckets=4).id).id)
    db.admin(admin.SetProperties(posts.record.id, protected=True))

    def building(spaces):
        (space,) = (each for each in spaces if each["table"] == "posts")
        space["indexes"][0] |= {"state": "building", "progress": 0.25}

    try:
        with visiting(browser, site.url, answers={"ListKeySpaces": building}, **PHONE) as page:
            table = page.locator("[data-table=posts]")
            for name, value in {
                "Hash key": "user:str",
                "Sort key": "at:int:desc",
                "TTL": "2h",
                "History": "1h",
                "Salted key": "celebrity in 4 buckets",
                "Tag": f"team={MARKUP}",
            }.items():
                expect(fact(table, name)).to_contain_text(value)
            expect(table.locator("h3 .badge")).to_have_text("protected")
            local, unique = table.locator(".indexes > li").all()
            expect(local).to_contain_text("by_taglocal index ontag:str, at:intbuilding, 25%")
            expect(unique).to_contain_text(re.compile("by_urlunique global index.* onurl:str"))
            expect(unique.locator(".strip")).to_be_visible()
            assert fits(page)
    finally:
        db.admin(admin.SetProperties(posts.record.id, protected=False))


def test_every_partition_is_drawn_and_listed(browser, db, site):
    ids = [str(p.id) for p in db.create_table("many", hash="id:int", partitions=256).partitions()]
    with visiting(browser, site.url, **PHONE) as page:
        table = page.locator("[data-table=many]")
        runs, listed = table.locator(".strip > span"), table.locator("td:first-child")
        expect(runs).to_have_count(64)
        assert runs.first.bounding_box()["width"] >= 3
        expect(runs.first).to_have_attribute("title", "4 partitions, from the start")
        table.get_by_text("256 partitions").tap()
        button(table, "Next page").tap()
        expect(listed).to_have_text(ids[25:50])
        button(table, "Last page").tap()
        db.create_table("earlier", hash="id:int", partitions=1)
        ask_again(page)
        expect(page.locator("[data-table=earlier]")).to_be_visible()
        expect(listed).to_have_text(ids[250:])


# The other panels


def test_transactions_feeds_scrubbing_clocks_and_slow_requests(browser, own, db, site):
    table = filled(db, "accounts")
    before = sum(node.conflicts for node in db.status().nodes)
    with pytest.raises(shardkv.Conflict), db.transaction() as tx:
        tx.put(table, tx.get(table, 1) | {"text": "late"})
        table.put({"id": 1})
    table.put_many({"id": n} for n in range(200, 3000))
    assert table.count(where=[("email", "=", "nobody")]) == 0
    following = "changes accounts --follow"
    with (
        Shell(SHARDKV_CLUSTER=own.address).spawn(following, stdout=subprocess.DEVNULL) as feed,
        visiting(browser, site.url) as page,
    ):
        try:
            expect(fact(page, "Feed requests waiting")).to_have_text(re.compile("^[1-9]"))
        finally:
            feed.kill()
        expect(fact(page, "Conflicts")).to_have_text(str(before + 1))
        expect(fact(page, "History kept")).to_have_text(re.compile(r"^[\d.]+ [KM]B"))
        expect(page.locator("#scrubbing dd")).to_have_text([re.compile("ago$|^not yet$")] * 4)
        expect(page.locator("#clocks dt")).to_have_count(6)
        page.get_by_label("Order of slow requests").select_option("rows")
        slowest = page.locator("#slow li").first
        expect(slowest).to_contain_text("accounts count where email = ?")
        expect(slowest).to_contain_text("3,000 rows examined")


def test_what_needs_attention_is_marked_and_the_rest_is_not(browser, site):
    well = IndexInfo("notes", "well", [], "global", "hash", True, "", "ready", "", 1.0, 0, 0.1, 1)

    def troubled(status):
        slow = replace(well, name="slow", pending=1200, lag_s=42.0)
        status["indexes"] = [well, slow, replace(well, name="new", state="building", progress=0.25)]
        status["suggestions"] = [admin.Suggestion("node1", "it is airy", "shardkv compact node1")]
        status["nodes"][0] |= {"slow": True, "compacting": 0.5, "scrubbed_s_ago": 200_000}
        status["nodes"][1] |= {"locks": 2, "lock_age_s": 12.3, "lock_waiters": 3, "low_disk": True}

    def ahead(clock):
        clock["members"][0]["skew_ms"] = 90_000

    with visiting(browser, site.url, answers={"GetStatus": troubled, "GetClock": ahead}) as page:
        expect(page.locator("#health li")).to_contain_text(
            ["42 s behind", "25% of the rows", "Suggestionit is airyshardkv compact node1"]
        )
        expect(page.locator("#health")).not_to_contain_text("Index well")
        expect(page.locator(".node .badge")).to_have_text(["slow", "up", "up", "up"])
        expect(page.locator(".node").first).to_contain_text("Compacting50%")
        marked = ["12 s", "3", "node2", "56 h ago", "90 s ahead"]
        expect(page.locator(".vitals .warn")).to_have_text(marked)


# Plans


def test_a_drain_warns_as_the_command_line_does_and_asks_first(browser, own, db, site):
    plan = db.plan_rebalance(drain="node4")
    (warning,) = plan.warnings
    assert warning in Shell(SHARDKV_CLUSTER=own.address).run(f"rebalance show {plan.id}").stderr
    with visiting(browser, site.url) as page:
        expect(page.locator("#plan .warnings")).to_have_text(warning)
        button(page, "Approve").click()
        expect(page.get_by_role("dialog").locator("li")).to_have_text([warning])
        expect(button(page, "Go back")).to_be_focused()
        page.keyboard.press("Enter")
        button(page, "Cancel plan").click()
        button(page, f"Cancel plan {plan.id}").click()
        expect(page.locator("#plan")).to_contain_text("the dashboard. It never ran")
    assert db.plan(plan.id).approved_at is None


def tap_anew(page, name):
    """A plan's buttons share one spot, and the page ignores the second half of a double tap."""
    page.locator("#plan h2").tap()
    button(page, name).tap()


def test_plans_are_steered_by_touch_and_stay_in_sight(browser, db, site):
    filled(db, "wide", partitions=32)
    plan = db.throttle_plan(db.plan_replicas("wide", 4).id, RATE_MIN)
    with visiting(browser, site.url, **PHONE) as page:
        panel, state = page.locator("#plan"), page.locator("#plan .badge")
        panel.locator("summary").tap()
        panel.locator("tbody tr").last.scroll_into_view_if_needed()
        lines = "cells => cells.map(cell => Math.round(cell.offsetHeight / 19))"
        assert set(panel.locator("td").evaluate_all(lines)) == {1}, "no word is broken"
        assert fits(page)
        expect(button(page, "Approve")).to_be_in_viewport(ratio=1)
        tap_anew(page, "Approve")
        expect(state).to_have_text("running")
        expect(panel.get_by_role("progressbar")).to_be_in_viewport(ratio=1)
        tap_anew(page, "Pause")
        expect(state).to_have_text("paused")
        db.throttle_plan(plan.id, RATE_DEFAULT)
        tap_anew(page, "Resume")
        expect(state).to_have_text("done")
        expect(panel.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "100")

        tap_anew(page, "Dismiss")
        fewer = db.plan_replicas("wide", 2)
        ask_again(page)
        tap_anew(page, "Approve")
        expect(page.get_by_role("dialog").locator("li")).to_have_text(fewer.warnings)
        button(page, f"Approve plan {fewer.id}").tap()
        expect(state).to_have_text("done")
    assert db.plan(fewer.id).approved_by == "the dashboard"


def test_a_plan_that_will_not_run_says_so_and_stays_until_dismissed(browser, db, site):
    filled(db, "small")
    first, second = db.plan_rekey("small", hash="email:str"), db.plan_replicas("small", 4)
    with visiting(browser, site.url) as page:
        panel, waiting = page.locator("#plan"), page.locator("#health li")
        expect(waiting).to_contain_text([f"Plan {second.id}:", f"Plan {first.id}:"])
        db.cancel_plan(second.id)
        ask_again(page)
        expect(waiting).to_have_text([re.compile(f"Awaits approvalPlan {first.id}:")])
        expect(panel.locator("h2")).to_have_text(f"Plan {second.id} cancelled")
        expect(panel.get_by_role("button")).to_have_text(["Dismiss"])
        expect(panel).not_to_contain_text(re.compile("It copies|→"))
        button(page, "Dismiss").click()
        expect(panel).to_be_hidden()

        button(page, f"Review plan {first.id}").click()
        expect(panel).to_be_focused()
        expect(panel).to_contain_text("the whole of table small, in all its copies")
        expect(panel).to_contain_text("Data of small alone")
        expect(panel).not_to_contain_text("of the data")
        db.drop_table("small")
        ask_again(page)
        expect(panel).to_contain_text("can no longer run, because the cluster has changed: the t")

        db.wait_for_plan(db.approve_plan(db.plan_rebalance().id).id)
        button(page, "Plan a rebalance").click()
        expect(panel.locator(".badge")).to_have_text("nothing to do")
        expect(panel.get_by_role("button")).to_have_text(["Dismiss"])


def test_moves_raise_no_alarm_and_a_rekey_leaves_no_idle_past(browser, db, site):
    table, verdicts = filled(db, "moved", partitions=24), set()

    def traffic():
        table.get(7)
        moments = json.loads(site.post({"type": "GetHeatMap", "table": "moved"}).text)["moments"]
        return moments and any(moments[-1]["reads"])

    with repeating(lambda: verdicts.add(db.status().verdict.partition(":")[0])):
        for copies in (4, 3):
            db.wait_for_plan(db.approve_plan(db.plan_replicas("moved", copies).id).id)
    assert verdicts == {"Healthy"}
    wait_until(traffic)
    db.wait_for_plan(db.approve_plan(db.plan_rekey("moved", range="id:int").id).id)
    with visiting(browser, site.url) as page:
        page.get_by_label("Table", exact=True).select_option("moved")

        def reading():
            page.locator("#heat-map").press("ArrowLeft")
            return page.locator("#heat-reading").inner_text()

        expect(page.locator("#heat-keys bdi").first).to_be_visible()
        wait_until(lambda: "in the whole table, before it was salted or rekeyed" in reading())


# Failures


def test_a_panel_that_cannot_be_refreshed_says_so(browser, site):
    def without_tables(route):
        if route.request.post_data_json["type"] == "ListKeySpaces":
            route.fulfill(status=503, body="busy")
        else:
            route.continue_()

    with visiting(browser, site.url) as page:
        page.route("**/api", without_tables)
        ask_again(page)
        expect(page.locator("#tables")).to_have_attribute("data-old", "Out of date: busy")
        page.unroute_all(behavior="ignoreErrors")
        ask_again(page)
        expect(page.locator("[data-old]")).to_have_count(0)


def test_a_dead_node_comes_with_its_meaning_and_its_command(browser, own, db, site):
    db.create_table("other", hash="id:int")
    own.kill("node2")
    try:
        with visiting(browser, site.url) as page:
            expect(page.locator("h1:visible")).to_have_text("Degraded")
            finding = page.locator("#health li", has_text="Short of copies")
            expect(finding).to_contain_text([re.compile("node2 is down: .* of notes, other")])
            expect(finding).to_contain_text("go on, but they stop if one more copy")
            expect(page.locator(".strip .short").first).to_be_visible()
            shell = Shell(SHARDKV_CLUSTER=own.address)
            shown = shell.run("status").stdout
            assert "what it means: reads and writes go on" in shown
            assert re.search(r"(?m)^node2 .* down .* \? ", shown)  # Its data is unknown, not 0 B.
            shell.run(finding.locator("code").inner_text().removeprefix("shardkv "))
            expect(page.locator("h1:visible")).to_have_text("Healthy")
    finally:
        own.start("node2")


def test_a_problem_counts_no_index_as_a_table(browser, db, site):
    def ail(status):
        names = [*"abcdef", "a/by_x", "b/by_y"]
        status["problems"] = [admin.Problem(False, name, [1], "cause", "advice") for name in names]

    with visiting(browser, site.url, answers={"GetStatus": ail}) as page:
        expect(page.locator("#health")).to_contain_text("cause: 8 partitions of 6 tables")


def test_a_heat_map_with_no_width_is_not_drawn(browser, db, site):
    with visiting(browser, site.url) as page:
        expect(page.locator("#heat-keys")).to_contain_text("start")
        page.locator("#heat-map").evaluate(
            "map => Object.defineProperty(map, 'clientWidth', { value: 0 })"
        )
        page.locator("#heat-measure").select_option("reads")
        assert page.locator("#heat-map").evaluate("map => map.width") == 0


def test_it_recovers_at_once_from_a_router_that_froze_or_stopped(browser, own, db, site):
    _, standby = routers(own)
    plan = db.plan_replicas("notes", 4)
    with visiting(browser, site.url) as page:
        freshness = page.locator("#freshness")
        page.clock.install()
        page.reload()
        expect(button(page, "Approve")).to_be_visible()
        own.freeze(standby)
        try:
            page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 3)
            ask_again(page)
            page.clock.run_for(10_000)
            expect(freshness).to_contain_text("old: waiting for the router")
        finally:
            own.thaw(standby)
        expect(freshness).to_have_text("Live")  # Though the page's clock stands still.
        with page.expect_request(lambda sent: "GetStatus" in sent.post_data):
            page.clock.run_for(2000)
        page.clock.resume()

        own.stop(standby)
        try:
            button(page, "Approve").click()
            expect(page.locator("#notice")).to_contain_text("not confirmed: the router does not")
            expect(freshness).to_contain_text("old: the router does not answer")
        finally:
            own.start(standby)
        expect(freshness).to_have_text("Live")
        expect(page.locator("#notice")).to_be_empty()
        assert db.plan(plan.id).state == "proposed"
        page.locator("#heat-map").click(position={"x": 2, "y": 2})
        expect(page.locator("#heat-reading")).to_contain_text("not known. This router was not")


def test_a_standby_keeps_the_page_alive_through_an_election(browser, own, db, site):
    controller, standby = routers(own)
    filled(db, "elected")
    plan = db.plan_replicas("elected", 4)
    with visiting(browser, site.url) as page:
        expect(button(page, "Approve")).to_be_visible()
        page.evaluate(NOTE_TITLES)
        own.kill(controller)
        try:
            ask_again(page)
            leading = page.locator(".routers li", has_text="controller")
            expect(leading).to_contain_text(own.address_of(standby))
            button(page, "Approve").click()
            expect(page.locator("#plan h2")).to_have_text(f"Plan {plan.id} done")
            expect(page.locator("[data-old]")).to_have_count(0)
            assert set(page.evaluate("titles")) <= {"Healthy · shardkv", "Degraded · shardkv"}
        finally:
            own.start(controller)


# Access


def test_a_secured_cluster_holds_the_page_to_its_token(browser):
    with temporary_cluster(1, secure=True, dashboards=True) as cluster, cluster.connect() as db:
        site = Site(cluster.state.dashboard, cluster.secrets / "ca.pem")
        reader = db.create_token("viewer", "read").token
        shop = db.create_token("shop", "admin", tables="shop_*", expires="1h").token
        boss = (cluster.secrets / "admin.token").read_text().strip()
        make_plan = {"type": "MakePlan", "token": "t", "who": "someone else"}
        assert site.request("/metrics").status == site.post(make_plan).status == 401
        assert site.request("/metrics", token=reader).status == 200
        assert "needs the admin role" in site.post(make_plan, token=reader).text
        assert json.loads(site.post(make_plan, token=boss).text)["proposed_by"] == "admin"
        for name in ("shop_carts", "payroll"):
            db.create_table(name, hash="id:int", partitions=1)
        db.plan_rekey("payroll", range="id:int")

        # `site` has checked the certificate. The browser has no way to be given an authority.
        with visiting(browser, site.url, ignore_https_errors=True) as page:

            def sign_in(token, said):
                page.get_by_label("Token").fill(token)
                page.keyboard.press("Enter")
                expect(page.get_by_text(said)).to_be_visible()

            sign_in(access.new_secret(), "not one of")
            cluster.stop("router1")
            sign_in(reader, "Not signed in yet: the router does not answer")
            cluster.start("router1")
            expect(page.locator("#freshness")).to_have_text("Live · read role")
            expect(page.locator("#plan")).to_contain_text("sign in with an admin token")
            expect(page.locator("main button:visible")).to_have_text(["Review", "Dismiss"])
            db.revoke_token("viewer")
            expect(page.get_by_text("has been revoked")).to_be_visible()
            assert "payroll" not in page.content()

            sign_in(shop, "Live · admin role · only shop_* · expires in")
            expect(page.locator("#tables h3")).to_have_text(["shop_carts"])
            expect(page.locator("#clocks dt")).to_have_count(2)
            expect(page.locator("#slow-list")).not_to_be_empty()
            expect(page.locator("main button:visible, [data-old]")).to_have_count(0)
            assert "payroll" not in page.content()

            button(page, "Sign out").click()
            brief = db.create_token(
                "brief", "read", expires=datetime.now(UTC) + timedelta(seconds=2)
            )
            sign_in(brief.token, "token 'brief' expired")
            expect(page.locator("main")).to_be_hidden()


def test_status_gives_the_address(own, site):
    assert site.url in Shell(SHARDKV_CLUSTER=own.address).run("status").stdout


def test_other_origins_and_names_are_refused(site):
    status, port = {"type": "GetStatus"}, site.address.partition(":")[2]
    assert json.loads(site.post(status, Origin=site.url).text)["healthy"]
    assert site.post(status, Host=f"localhost:{port}").status == 200
    for headers in (
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Host": f"other.example:{port}"},
        {"Host": f"127.0.0.1.other.example:{port}", "Origin": "http://127.0.0.1.other.example"},
    ):
        assert site.post(status, **headers).status == 403
        assert site.request("/metrics", **headers).status == 403
    linked = site.request("/", Sec_Fetch_Site="cross-site")
    assert linked.status == 200
    assert "default-src 'none'" in linked.headers["Content-Security-Policy"]


def test_bad_requests_get_clear_errors(site):
    assert site.request("/api", '{"type":"GetStatus"}', Content_Type="text/plain").status == 415
    assert site.post({"type": "UnsafeRecover"}).status == 400
    assert site.post({"type": "GetHeatMap", "table": "x" * (1 << 20)}).status == 413
    missing = site.post({"type": "GetHeatMap", "table": "note"})
    assert (missing.status, missing.text) == (
        404,
        "there is no table 'note'; did you mean 'notes'?",
    )
    assert site.request("/site.py").status == 404


def test_a_port_that_is_exposed_or_taken_is_refused(tmp_path):
    router = f"router --data {tmp_path} --listen 127.0.0.1:0 --http"
    assert "beyond loopback" in Shell().error(f"{router} 0.0.0.0:0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Shell().spawn(f"{router} {port}", stderr=subprocess.PIPE, text=True) as process:
            assert f"error: cannot listen on 127.0.0.1:{port}" in process.stderr.read()


# Firefox


@pytest.mark.filterwarnings("ignore:.telnetlib. is deprecated")  # Marionette imports it.
def test_a_tour_of_every_panel_in_firefox_by_touch(db, site, tmp_path):
    if not FIREFOX.path():
        pytest.skip(FIREFOX.missing)
    table = filled(db, "toured", partitions=32)
    table.create_index("by_email", on="email:str", scope="local")
    plan = db.plan_replicas("toured", 2)
    with firefox(tmp_path) as page, repeating(lambda: table.get(1234567890123456789)):

        def shows(selector, text):
            script = "return document.querySelector(arguments[0])?.innerText ?? ''"
            wait_until(lambda: text in page.execute_script(script, [selector]))

        def tap(selector):
            element = page.find_element("css selector", selector)
            page.execute_script("arguments[0].scrollIntoView({block: 'center'})", [element])
            finger = page.actions.sequence("pointer", "finger", {"pointerType": "touch"})
            finger.pointer_move(0, 0, origin=element).pointer_down().pointer_up().perform()

        page.set_window_rect(width=390, height=800)
        page.navigate(site.url)
        shows("#health", "Healthy")
        shows("#plan", plan.warnings[0])
        tap("[data-action=approve]")
        shows("dialog[open]", plan.warnings[0])
        tap("dialog .danger")
        shows("#plan .badge", "done")
        shows("#hot", "toured 1234567890123456789")
        shows("#nodes", "Zone d")
        shows("#transactions", "Conflicts")
        shows("#history", "Feed lag")
        shows("#scrubbing", "node4")
        shows("#clocks", "node4")
        shows("[data-table=toured]", "by_email")
        tap("[data-table=toured] summary")
        shows("[data-table=toured] .pager", "25 of 32")
        tap("[data-table=toured] [aria-label='Next page']")
        shows("[data-table=toured] .pager", "32 of 32")
        tap("#heat-map")
        shows("#heat-reading", "s ago: ")
        widths = "return [innerWidth, document.documentElement.scrollWidth]"
        assert max(page.execute_script(widths)) == 390
        assert not page.find_elements("css selector", "[data-old], #slow-list:empty")
