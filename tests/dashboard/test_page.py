"""The page in headless Chromium, on real clusters."""

import json
import re
import socket
import subprocess
import threading
from contextlib import contextmanager

import msgspec
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from shardkv_deploy.testing import temporary_cluster
from shardkv_proto import access, admin
from shardkv_proto.encoding.indexes import IndexInfo
from tests.cli.running import Shell
from tests.dashboard.browser import FLAGS, MISSING, chromium
from tests.dashboard.sites import Site
from tests.waiting import wait_until

MARKUP = "<img src=x onerror=alert(1)>`b`"
PHONE = {"width": 360, "height": 700}

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := chromium()):
        pytest.skip(MISSING)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


def start():
    with temporary_cluster(zones="abc", dashboards=True) as cluster, cluster.connect() as db:
        table = db.create_table("notes", range="id:str", split_at=[MARKUP, *"cegikmo"])
        table.put_many({"id": f"{c}{n}", "text": "x" * 500} for c in "acegikmo" for n in range(40))
        yield cluster


@pytest.fixture(scope="module")
def own():
    yield from start()


@pytest.fixture
def growing():
    """For a test that adds a node."""
    yield from start()


@pytest.fixture
def site(own):
    return Site(own.state.dashboard)


@contextmanager
def visiting(browser, url, **options):
    """Fails on a script's error, a breach of the page's policy, or a request to anywhere else."""
    with browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent.url))
        page.goto(url)
        yield page
        assert not faults


def ask_again(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


@contextmanager
def reading(cluster, key):
    stop = threading.Event()

    def read(table):
        while not stop.wait(0.005):
            table.get(key)

    with cluster.connect() as db:
        reader = threading.Thread(target=read, args=[db.table("notes")])
        reader.start()
        try:
            yield
        finally:
            stop.set()
            reader.join()


def test_a_hot_key_is_found_and_stays_text_even_on_a_phone(browser, own, site):
    phone = {"viewport": PHONE, "color_scheme": "dark"}
    with reading(own, MARKUP), visiting(browser, site.url, **phone) as page:
        expect(page.locator("h1:visible")).to_have_text("Healthy")
        expect(page.locator("#nodes h3")).to_have_text(["Zone a", "Zone b", "Zone c"])
        expect(page.locator(".strip > span")).to_have_count(9)
        expect(page.locator(".strip .from")).to_have_text(["", MARKUP, *"cegikmo"])
        expect(page.locator("#hot strong").first).to_have_text(f"notes {MARKUP}")
        expect(page.locator("#heat-reading")).to_contain_text("About")
        page.locator("#heat-map").press("ArrowDown")
        page.locator("#heat-map").press("ArrowDown")
        expect(page.locator("#heat-reading bdi").first).to_have_text(MARKUP)
        page.get_by_text("9 partitions", exact=True).click()
        expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
        expect(page.locator("main img")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_only_indexes_that_need_attention_are_listed(browser, site):
    """A real index does not stay behind on demand, so these are put into the router's answer."""
    well = IndexInfo("notes", "well", [], "global", "hash", True, "", "ready", "", 1.0, 0, 0.1, 1)
    indexes = [
        well,
        replace(well, name="slow", pending=1200, lag_s=42.0),
        replace(well, name="new", state="building", progress=0.25),
    ]

    def with_indexes(route):
        answer = route.fetch().json()
        if route.request.post_data_json["type"] == "GetStatus":
            answer["indexes"] = msgspec.to_builtins(indexes)
        route.fulfill(json=answer)

    with visiting(browser, site.url) as page:
        page.route("**/api", with_indexes)
        ask_again(page)
        expect(page.locator("#health li")).to_contain_text(["42 s behind", "25% of the rows"])
        expect(page.locator("#health")).not_to_contain_text("Index well")
        page.unroute_all(behavior="ignoreErrors")


def test_a_slow_node_says_so(browser, site):
    def with_a_slow_node(route):
        answer = route.fetch().json()
        if route.request.post_data_json["type"] == "GetStatus":
            answer["nodes"][0]["slow"] = True
        route.fulfill(json=answer)

    with visiting(browser, site.url) as page:
        page.route("**/api", with_a_slow_node)
        ask_again(page)
        expect(page.locator("#nodes .badge")).to_have_text(["slow", "up", "up"])
        page.unroute_all(behavior="ignoreErrors")


def test_many_partitions_are_drawn_in_runs_that_can_be_seen(browser, own, site):
    with own.connect() as db:
        db.create_table("many", hash="id:int", partitions=192)
        try:
            with visiting(browser, site.url, viewport=PHONE) as page:
                runs = page.locator("[data-table=many] .strip > span")
                expect(runs).to_have_count(64)
                assert runs.first.bounding_box()["width"] >= 3
                expect(runs.first).to_have_attribute("title", "3 partitions, from the start")
        finally:
            db.drop_table("many")


def test_a_panel_that_cannot_be_refreshed_says_so(browser, site):
    def without_tables(route):
        if route.request.post_data_json["type"] == "ListKeySpaces":
            route.fulfill(status=503, body="busy")
        else:
            route.continue_()

    with visiting(browser, site.url) as page:
        page.route("**/api", without_tables)
        ask_again(page)
        for panel in ("#tables", "#heat"):
            expect(page.locator(panel)).to_have_attribute("data-old", "Out of date: busy")
        page.unroute_all(behavior="ignoreErrors")
        ask_again(page)
        expect(page.locator("[data-old]")).to_have_count(0)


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


def test_a_plan_is_approved_paused_and_cancelled_by_click(browser, growing):
    with visiting(browser, Site(growing.state.dashboard).url) as page, growing.connect() as db:
        state = page.locator("#plan .badge")

        def click(name):
            page.get_by_role("button", name=name, exact=True).click()

        growing.add("d")
        expect(page.locator("#health")).to_contain_text("node4 has joined")
        expect(page.locator("#plan .change", has_text="node4").first).to_contain_text("0 B →")
        (first,) = db.status().plans
        db.admin(admin.SteerPlan(first.id, "throttle", rate=1000))
        click("Approve")
        expect(state).to_have_text("running")
        click("Pause")
        expect(state).to_have_text("paused")
        page.once("dialog", lambda dialog: dialog.accept())
        click("Cancel plan")
        expect(state).to_have_text("cancelled")

        click("Plan a rebalance")
        expect(page.locator("#plan")).to_be_focused()
        expect(state).to_have_text("proposed")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(state).to_have_text("done")
        expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "100")
        plans = [plan for plan in db.admin(admin.ListPlans()) if plan.approved_by]
        assert [(plan.state, plan.approved_by) for plan in plans] == [
            ("cancelled", "the dashboard"),
            ("done", "the dashboard"),
        ]
        assert db.status().nodes[3].replicas > 0


def test_it_tells_of_a_dead_node_and_of_old_data(browser, own, site):
    with own.connect() as db:
        db.create_table("other", hash="id:int")
    own.kill("node2")
    wait_until(lambda: not json.loads(site.post({"type": "GetStatus"}).text)["healthy"])
    with visiting(browser, site.url) as page:
        expect(page.locator("h1:visible")).to_have_text("Degraded")
        expect(page.locator("#health li").first).to_contain_text("node2 is down")
        expect(page.locator("#health li", has_text="Short of copies")).to_contain_text(
            ["partitions of notes, other"]
        )
        shown = Shell(SHARDKV_CLUSTER=own.address).run("status").stdout
        assert re.search(r"(?m)^node2 .* down .* \? ", shown)  # Its data is unknown, not 0 B.
        expect(page.locator(".strip .short").first).to_be_visible()
        expect(page.locator("#freshness")).to_have_text("Live")
        own.kill("router1")
        expect(page.locator("#freshness")).to_contain_text("old: the router does not answer")
        own.start("router1", "node2")
        expect(page.locator("#freshness")).to_have_text("Live")
    own.wait_healthy()
    with own.connect() as db:
        db.drop_table("other")


def test_a_secured_cluster_holds_the_page_to_its_tokens_role(browser):
    with temporary_cluster(1, secure=True, dashboards=True) as cluster, cluster.connect() as db:
        site = Site(cluster.state.dashboard, cluster.secrets / "ca.pem")
        reader, boss = access.new_secret(), (cluster.secrets / "admin.token").read_text().strip()
        db.admin(admin.CreateToken("viewer", "read", access.digest_of(reader)))
        make_plan = {"type": "MakePlan", "token": "t", "who": "someone else"}
        assert site.request("/metrics").status == site.post(make_plan).status == 401
        assert site.request("/metrics", token=reader).status == 200
        assert "needs the admin role" in site.post(make_plan, token=reader).text
        assert json.loads(site.post(make_plan, token=boss).text)["proposed_by"] == "admin"

        # `site` has checked the certificate. The browser has no way to be given an authority.
        with visiting(browser, site.url, ignore_https_errors=True) as page:
            for token, said in (access.new_secret(), "not one of"), (reader, "Live · read role"):
                page.get_by_label("Token").fill(token)
                page.keyboard.press("Enter")
                expect(page.get_by_text(said)).to_be_visible()
            expect(page.get_by_role("button", name="Plan a rebalance")).to_be_disabled()
            db.admin(admin.RevokeToken(access.id_of(access.digest_of(reader))))
            expect(page.get_by_text("has been revoked")).to_be_visible()
            expect(page.locator("main")).to_be_hidden()
