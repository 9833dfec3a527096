"""The page at `/`, in Chromium."""

import json
import os
import shutil

import pytest

from support.command import wait_for
from support.faults import faulty_serving

webdriver = pytest.importorskip("selenium.webdriver")
BROWSER, DRIVER = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
pytestmark = pytest.mark.skipif(not (BROWSER and DRIVER), reason="needs chromium and chromedriver on PATH")

KEY = "open-sesame"
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>é🦜</b>"

# The model's weights are random, so what it says is steered from the browser's side of the wire.
RECORD_AND_STEER = """
const [extras, realFetch] = [arguments[0], window.realFetch ??= window.fetch];
window.sent ??= [];
window.fetch = (url, options) => {
  if (!options?.body) return realFetch(url, options);
  window.sent.push(JSON.parse(options.body));
  return realFetch(url, {...options, body: JSON.stringify({...window.sent.at(-1), ...extras})});
};
"""
ANSWER_WITH = """
const bytes = new TextEncoder().encode(arguments[0]);
const byteByByte = {start(stream) { bytes.forEach(byte => stream.enqueue(Uint8Array.of(byte))); stream.close(); }};
window.fetch = async () => new Response(new ReadableStream(byteByByte));
"""


class Page:
    def __init__(self, browser):
        self.browser = browser

    def __getitem__(self, name):
        return self.browser.find_element("id", name)

    def texts(self, selector):
        return [
            found.get_property("textContent")
            for found in self.browser.find_elements("css selector", selector)
        ]

    def say(self, text):
        self["message"].send_keys(text + "\n")

    def wait_for_reply(self):
        wait_for(self["send"].is_displayed)


@pytest.fixture(scope="module")
def server(tiny_bundle):
    with faulty_serving(
        tiny_bundle, "--api-key", KEY, "--kv-cache-tokens", 512, headers={"Authorization": f"Bearer {KEY}"}
    ) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = BROWSER
    quiet = ("background-networking", "component-update", "dev-shm-usage", "gpu", "quic", "sync")
    for argument in ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]:
        options.add_argument(argument)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root without it
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    browser.get(server.url)
    page = Page(browser)
    wait_for(page["key"].is_displayed)
    page["key"].send_keys(KEY + "\n")
    wait_for(lambda: page["model"].text == "m")
    return page


def test_the_page_asks_for_the_key_until_it_is_right(browser, server):
    assert server.http.get("/").status_code == 200
    assert server.http.get("/", headers={"Authorization": "", "Accept": "text/html"}).status_code == 401
    browser.get(server.url)
    page = Page(browser)
    wait_for(page["key"].is_displayed)
    page["key"].send_keys("wrong\n")
    wait_for(lambda: "wrong" in page["problem"].text)
    assert page["key"].is_displayed() and page["model"].text == ""


def test_a_conversation_shows_the_models_replies_and_their_speed(page, server):
    steering = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    page.browser.execute_script(RECORD_AND_STEER, steering)
    with server.switches.on("slow"):
        page.say("Hello")
        page.wait_for_reply()
    expected = server.chat("Hello", **steering)["choices"][0]["message"]["content"]
    assert page.texts(".assistant") == [expected]
    assert page["first-token"].text.endswith(" ms") and float(page["speed"].text.split()[0]) > 0

    page.say("Again")
    page.wait_for_reply()
    page["clear"].click()
    page.say("Afresh")
    page.wait_for_reply()
    sent = [
        [turn["content"] for turn in body["messages"]] for body in page.browser.execute_script("return sent")
    ]
    assert sent == [["Hello"], ["Hello", expected, "Again"], ["Afresh"]]
    loaded = page.browser.execute_script(
        "return performance.getEntriesByType('resource').map(entry => entry.name)"
    )
    assert loaded and all(url.startswith(server.url) for url in loaded)


def test_kv_use_rises_with_a_reply_and_stop_frees_it(page, server):
    page.browser.execute_script(RECORD_AND_STEER, {"ignore_eos": True})
    with server.switches.on("slow"):
        page.say("Go on")
        wait_for(lambda: page["load"].text == "1 / 0" and page["kv-meter"].get_property("value") > 0)
        page["stop"].click()
        wait_for(lambda: page["kv"].text == "0.0%")
    assert server.metric('enginebox_requests_total{outcome="aborted"}') == 1
    assert page["problem"].text == "" and page["send"].is_displayed()


def test_markup_from_the_model_the_user_or_an_error_stays_text(page):
    delta = {"reasoning_content": MARKUP, "content": MARKUP}
    events = [{"choices": [{"delta": delta}]}, {"error": {"message": MARKUP}}]
    stream = "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events)
    page.browser.execute_script(ANSWER_WITH, stream)
    page.say("<i>Hi</i>")
    wait_for(lambda: page["problem"].text)
    assert page.texts(".user, .note, .assistant, #problem") == ["<i>Hi</i>", MARKUP, MARKUP, MARKUP]
    assert page.texts("img, b, i") == [] and page.browser.title == "enginebox"


def test_a_refused_message_is_explained_and_not_lost(page):
    page.browser.execute_script(RECORD_AND_STEER, {"max_tokens": 10**6})
    page.say("Too much")
    wait_for(lambda: "context length" in page["problem"].text)
    assert page["message"].get_property("value") == "Too much" and page.texts(".user") == []
