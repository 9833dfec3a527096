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
# As Ray's gateway would show it: under new processes, and with a line for each replica.
RESTART_WITH = """
const [models, earlierFetch] = [arguments[0], window.fetch];
const replica = (name, running) => `process_start_time_seconds{replica="${name}"} 5.0
enginebox_requests_running{replica="${name}"} ${running}
enginebox_requests_waiting{replica="${name}"} 1.0
enginebox_kv_cache_usage_ratio{replica="${name}"} 0.${running}
`;
window.fetch = async (url, options) => {
  if (url.endsWith("/page/models")) return Response.json(models);
  return url.endsWith("/metrics") ? new Response(replica("a", 2) + replica("b", 3)) : earlierFetch(url, options);
};
"""
GO_OFFLINE = """
const earlierFetch = window.fetch;
window.fetch = (...given) => window.offline ? Promise.reject(new TypeError()) : earlierFetch(...given);
window.offline = true;
"""


class Page:
    def __init__(self, browser):
        self.browser = browser

    def __getitem__(self, name):
        return self.browser.find_element("id", name)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(found => found.textContent)"
        return self.browser.execute_script(script, selector)

    def say(self, text):
        self["message"].send_keys(text + "\n")

    @property
    def is_idle(self):
        return self["stop"].get_attribute("aria-disabled") == "true"

    @property
    def focus(self):
        return self.browser.switch_to.active_element.get_attribute("id")

    @property
    def sent(self):
        return self.browser.execute_script("return sent")

    def press(self, label):
        self.browser.find_element("xpath", f"//button[.='{label}']").click()

    def restart_with(self, *models):
        """Each is a name, a task and whether it chats."""
        rows = [dict(zip(("name", "task", "chats"), model), contextLength=256) for model in models]
        self.browser.execute_script(RESTART_WITH, rows)

    def wait_for_reply(self):
        wait_for(lambda: self.is_idle)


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
    sent = [[turn["content"] for turn in body["messages"]] for body in page.sent]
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
    assert page["problem"].text == "" and page.is_idle


def test_markup_from_the_model_the_user_or_an_error_stays_text(page):
    delta = {"reasoning_content": MARKUP, "content": MARKUP}
    events = [{"choices": [{"delta": delta}]}, {"error": {"message": MARKUP}}]
    stream = "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events)
    page.browser.execute_script(ANSWER_WITH, stream)
    page.say("<i>Hi</i>")
    wait_for(lambda: page["problem"].text)
    cut_off = f"The reply was cut off. {MARKUP}"
    assert page.texts(".user, .note, .assistant, #problem") == ["<i>Hi</i>", MARKUP, MARKUP, cut_off]
    assert page.texts("img, b, i") == [] and page.browser.title == "enginebox"


def test_a_refused_message_is_explained_and_not_lost(page):
    page.browser.execute_script(RECORD_AND_STEER, {"max_tokens": 10**6})
    page.say("Too much")
    wait_for(lambda: "context length" in page["problem"].text)
    assert page["message"].get_property("value") == "Too much" and page.texts(".user") == []


def test_a_full_context_offers_a_way_on(page):
    page.browser.execute_script(RECORD_AND_STEER, {"max_tokens": 1})
    filler = "~|" * 75
    for _ in range(2):
        page.browser.execute_script("message.value = arguments[0]", filler)
        page.say("")
        page.wait_for_reply()
    assert "too long" in page["problem"].text and page["message"].get_property("value") == filler
    page.press("Forget the older half and send")
    page.wait_for_reply()
    assert [len(body["messages"]) for body in page.sent] == [1, 3, 1]
    assert page["problem"].text == "" and page.focus == "message"


def test_a_stopped_server_is_named_and_the_message_can_be_sent_again(page):
    page.browser.execute_script(RECORD_AND_STEER + GO_OFFLINE, {"max_tokens": 1})
    page.say("Anyone?")
    wait_for(lambda: "could not be reached" in page["problem"].text)
    assert page["message"].get_property("value") == "Anyone?"
    page.browser.execute_script("window.offline = false")
    page.press("Try again")
    page.wait_for_reply()
    assert page.texts(".user") == ["Anyone?"] and page["problem"].text == ""


def test_a_double_click_sends_once_and_the_wait_shows_and_focus_stays(page, server):
    page.browser.execute_script(RECORD_AND_STEER, {"max_tokens": 2})
    page["message"].send_keys("Once")
    with server.switches.on("hold"):
        webdriver.ActionChains(page.browser).double_click(page["send"]).perform()
        wait_for(lambda: page["load"].text == "1 / 0")
        assert page.texts(".waiting") and not page.is_idle
    page.wait_for_reply()
    assert len(page.sent) == 1 and page.texts(".waiting") == [] and page.focus == "send"


def test_code_is_monospace_and_fits_a_phone(page):
    long_line = "x = 1; " * 40
    pieces = ["Use `", "f()`:\n``", "`py\n", long_line, "\n`", "``\nDone."]
    events = [json.dumps({"choices": [{"delta": {"content": piece}}]}) for piece in pieces]
    page.browser.execute_script(ANSWER_WITH, "".join(f"data: {each}\n\n" for each in [*events, "[DONE]"]))
    screen = {"width": 320, "height": 568, "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    page.say("Code")
    page.wait_for_reply()
    width, view_height = page.browser.execute_script("return [document.body.scrollWidth, view.clientHeight]")
    page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert page.texts(".assistant > *") == ["Use ", "f()", ":", long_line + "\n", "Done."]
    assert "monospace" in page.browser.find_element("tag name", "pre").value_of_css_property("font-family")
    assert width <= 320 and view_height > 568 / 2


def test_after_a_restart_the_page_has_the_new_models_and_continues_text_for_a_base_model(page, server):
    page.browser.execute_script(RECORD_AND_STEER, {"model": "m", "max_tokens": 4, "temperature": 0})
    page.restart_with(("vectors", "embed", False), ("chatty", "generate", True), ("base", "generate", False))
    wait_for(lambda: page.texts("option") == ["chatty", "base"])
    assert (page["load"].text, page["kv"].text) == ("5 / 2", "30.0%")
    page.browser.find_element("css selector", "option[value=base]").click()
    for text in ("Once upon", ""):
        page.say(text)
        page.wait_for_reply()
    expected = server.complete("Once upon", max_tokens=4)["choices"][0]["text"]
    assert page.texts(".assistant")[0] == expected
    asked = [(body["model"], body["prompt"]) for body in page.sent]
    assert asked == [("base", "Once upon"), ("base", "Once upon" + expected)]


def test_a_server_of_embeddings_says_what_it_is_for(page, server):
    page.restart_with((MARKUP, "embed", False))
    wait_for(lambda: f"{server.url}/v1/embeddings" in page["about"].text)
    assert page["model"].text == MARKUP and not page["message"].is_displayed()
