"""Opening the page in Chromium, and giving it something to show."""

import threading
from contextlib import contextmanager

import msgspec
from playwright.sync_api import expect

PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}

expect.set_options(timeout=60_000)


@contextmanager
def visiting(browser, url, *, answers=None, **options):
    """Fails on a script's error, a breach of the page's policy, or a request to anywhere else.

    `answers` has functions, by command, that change the router's answer to what it cannot be made
    to say on demand.
    """

    def change(route):
        if edit := answers.get(route.request.post_data_json["type"]):
            answer = route.fetch().json()
            edit(answer)
            route.fulfill(json=msgspec.to_builtins(answer))
        else:
            route.continue_()

    with browser.new_context(**options) as context:
        context.set_default_timeout(60_000)
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent.url))
        if answers:
            page.route("**/api", change)
        page.goto(url)
        yield page
        page.unroute_all(behavior="ignoreErrors")
        assert not faults, faults


def ask_again(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def fact(scope, name):
    return scope.locator(f".facts > div:has(dt:text-is('{name}')) dd")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]


@contextmanager
def repeating(work):
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.005):
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
