"""The dashboard in headless Chromium."""

import shutil
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from sojourn.model.hosts import HostState
from tests.cluster.sharing import await_host
from tests.sojourn.feeds.pools import host, task
from tests.sojourn.feeds.site import Site

NAME = "<img/src=x>&amp;"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-proxy-server"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium") or "chromium", args=QUIET)


@pytest.fixture
def page(browser):
    page, errors, asked = browser.new_page(), [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    page.on("request", lambda request: asked.append(request.url))
    yield page
    page.close()
    assert errors == []
    assert [url for url in asked if not url.startswith("http://127.0.0.1:")] == []


@pytest.fixture(scope="module")
def address(lab):
    command = [sys.executable, "-c", "from sojourn_testbed.cli import main; main()", "dashboard"]
    with subprocess.Popen(command, env={"SOJOURN_TESTBED": lab.name}, stdout=subprocess.PIPE, text=True) as window:
        yield window.stdout.readline().strip()
        window.terminate()


def tile(page, name):
    return page.locator(f".tile[data-key='{name}']")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_it_follows_a_task_from_host_to_host(lab, address, page):
    page.goto(address)
    expect(page.locator("#summary")).to_contain_text("3 of 3 hosts answer")
    job = lab.start("sleep", "600", user="user1", options=("--name", NAME))
    lab.move(job, "h2", "h3")
    row = page.locator("#task-rows tr", has_text=job)
    expect(row.locator(".path span")).to_have_text(["h1", "h2", "h3"])
    expect(row).to_contain_text(NAME)
    expect(page.locator("main img")).to_have_count(0)
    expect(page.locator("#chart .lane .name")).to_have_text(["h1", "h2", "h3"])
    expect(page.locator("#chart .mark")).to_have_count(2)
    expect(page.locator("#decision-rows")).to_contain_text(f"Starting {job}.0 on h1")

    page.locator("#move-rows summary", has_text="h2 → h3").press("Enter")
    opened = page.locator("#move-rows details[open]")
    expect(opened).to_contain_text("root asked.")
    expect(opened.locator("li.frozen", has_text="dump")).to_be_visible()
    expect(opened.locator("summary b")).to_contain_text("s frozen")

    page.get_by_label("Find a host").focus()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#chart .lane .name")).to_have_text(["h1"])
    expect(page.locator("#task-note")).to_have_text("No task on h1.")
    lab.sh("h1", "sojourn", "take", "h1")
    expect(tile(page, "h1").locator(".badge")).to_have_text("owned")
    expect(tile(page, "h1")).to_be_focused()
    page.keyboard.press("Escape")
    expect(row).to_be_visible()

    colour = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(colour)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(colour) != light
    page.set_viewport_size({"width": 340, "height": 700})
    assert fits(page)


def test_it_says_when_it_is_stale_and_comes_back_by_itself(lab, address, page):
    page.goto(address)
    expect(page.get_by_role("status")).to_have_text("Live")
    lab.daemon("h1", "balancer", "kill")
    expect(page.get_by_role("status")).to_contain_text("Stale")
    lab.daemon("h2", "monitor", "kill")
    lab.daemon("h1", "balancer", "start")
    expect(page.get_by_role("status")).to_have_text("Live")
    await_host(lab, "h3", state="up")
    expect(tile(page, "h3").locator(".badge")).to_have_text("up")
    expect(tile(page, "h2").locator(".badge")).to_have_text("unknown")


def test_a_thousand_hosts_and_ten_thousand_tasks(tmp_path, page):
    states = {7: HostState.UNKNOWN, 500: HostState.UNKNOWN, 900: HostState.CLOSED}
    hosts = [host(f"w{number}", state=states.get(number, HostState.UP)) for number in range(1000)]
    with Site(tmp_path) as site:
        site.publish(hosts, [task(number, host=f"w{number // 10}") for number in range(10_000)], time.time())
        page.goto(site.url)
        expect(page.locator("#summary")).to_contain_text("998 of 1,000 hosts answer")
        expect(page.locator("#chart .lane .name")).to_have_text(["the whole pool"])
        assert page.locator("*").count() < 1000
        page.get_by_role("button", name="unknown 2").click()
        expect(page.locator(".tile b")).to_have_text(["w7", "w500"])
        page.locator("#host-map").click(position={"x": 22, "y": 7})
        expect(page.locator("#task-rows code")).to_have_text([f"t{number}.0" for number in range(5000, 5010)])
        assert fits(page)
