"""The page at `/`, in headless Chromium."""

import json
import os
import subprocess
import sys

import pytest

from tests.server.process import PATIENCE, Server
from tests.support.browser import chromium
from tests.support.checkpoints import random_laya
from tests.support.commands import adjudge

AWKWARD = """<img src=x onerror="document.title=1"> it's $HOME `id` \\ "é" 🙂"""
KEY = "s3cret"
# The page's fields can hold none of these whole, and the ids are those of its example.
CALIBRATED = {
    "team": {
        "type": "choice",
        "instructions": 'Which "team":\nshould reply? ',
        "criteria": {"2": "two\nlines", "1": None, "a: b": None},
        "option_order": [2, 0, 1],
    },
    "refund": {"type": "noul", "instructions": "A refund is due.", "criteria": {"true": "money goes back"}},
}


def test_its_files_need_no_key_and_allow_no_other_source(small):
    with Server(small, "--device", "cpu", "--api-key", "secret") as server:
        scripts = [(f"/{name}.js", "javascript") for name in ("playground", "reply", "request")]
        for path, kind in ("/", "html"), ("/playground.css", "css"), *scripts:
            reply = server.get(path)
            assert (reply.status, reply.headers.get_content_type()) == (200, f"text/{kind}")
            assert "default-src 'self'" in reply.headers["content-security-policy"] and b"://" not in reply.body


@pytest.fixture(scope="module")
def calibration(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    (folder / "questions.json").write_text(json.dumps(CALIBRATED))
    (folder / "rows.csv").write_text("text,team,refund\n" + "".join(f"Order {i},{1 + i % 2},no\n" for i in range(120)))
    files = folder / "rows.csv", "--questions", folder / "questions.json", "--output", folder / "fit.json"
    done = adjudge("calibrate", small, *files, "--device", "cpu")
    assert done.returncode == 0, done.stderr
    return folder / "fit.json"


@pytest.fixture(scope="module")
def keyed(small, calibration, tmp_path_factory):
    """Serves two models, of which the second is calibrated."""
    other = random_laya(tmp_path_factory.mktemp("playground") / "other", seed=2)
    flags = "--api-key", KEY, "--calibration", calibration, "--max-input-tokens", 1000, "--max-body-bytes", 50_000
    with Server(other, small, "--device", "cpu", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def visit(browser):
    """No visit may raise an error in the page, or reach another server."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(1000 * PATIENCE)

        def visit(server):
            page = context.new_page()
            page.on("pageerror", faults.append)
            page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
            with page.expect_response("**/v1/models"):
                page.goto(server.url)
            return page

        yield visit
    assert not faults


def decide(page):
    """The request that went out, and its reply, once the page shows it."""
    with page.expect_response("**/v1/systemone") as caught:
        page.click("#decide")
    page.get_by_role("button", name="Decide", exact=True).wait_for()
    return caught.value.request.post_data_json, caught.value.json()


def form(page):
    return page.eval_on_selector_all("main :is(input, textarea, select)", "all => all.map(e => [e.value, e.checked])")


def enter_key(page, key):
    with page.expect_response("**/v1/models"):
        page.fill("#key", key)
        page.press("#key", "Tab")


def copied_answers(page, **environment):
    for language, program in ("curl", ["sh", "-c"]), ("python", [sys.executable, "-c"]):
        page.click(f"[data-language={language}]")
        page.click("#copy")
        page.get_by_role("button", name="Copied").wait_for()
        code = page.evaluate("navigator.clipboard.readText()")
        assert not any(secret in code for secret in environment.values())
        yield json.loads(subprocess.check_output([*program, code], env=os.environ | environment | {"no_proxy": "*"}))[
            "answers"
        ]


@pytest.mark.full
def test_bars_and_tokens_are_those_of_the_reply(visit, server):
    _, reply = decide(page := visit(server))
    team, urgency, refund = reply["answers"].values()
    shares = [*team["probabilities"].values(), *urgency["probabilities"].values(), refund["noul"], 1 - refund["noul"]]
    for row, share in zip(page.locator(".option").all(), shares, strict=True):
        bar, track = (row.locator(part).bounding_box()["width"] for part in (".bar", ".track"))
        assert bar / track == pytest.approx(share, abs=0.002)
        assert float(row.locator("span").last.inner_text().rstrip("%")) == pytest.approx(100 * share, abs=0.051)
    assert page.locator(".chosen span").first.inner_text() == team["choice"]
    assert page.inner_text("#usage").startswith(f"{reply['usage']['input_tokens']} tokens")


@pytest.mark.full
def test_edits_reach_the_request_and_its_copies_and_markup_stays_text(visit, server):
    page = visit(server)
    page.fill("#state", AWKWARD)
    for _ in range(3):
        page.locator("[name=remove]").first.click()
    page.click("#add")
    page.fill("[name=id]", AWKWARD)
    page.fill("[name=instructions]", AWKWARD)
    page.select_option("[name=type]", "choice")
    page.fill("[name=criteria]", f"{AWKWARD}\n2: two\n\n1\n__proto__")
    request, reply = decide(page)
    assert request["state"] == AWKWARD
    assert list(request["questions"][AWKWARD]["criteria"].items()) == [
        (AWKWARD, None),
        ("2", "two"),
        ("1", None),
        ("__proto__", None),
    ]
    assert page.locator(".option span:first-child").all_inner_texts() == [AWKWARD, "2", "1", "__proto__"]
    assert page.inner_text(".answer h3") == AWKWARD and not page.locator("img").count()
    assert list(copied_answers(page)) == [reply["answers"]] * 2


@pytest.mark.full
def test_errors_and_cuts_are_shown(visit, server):
    page = visit(server)
    page.fill("#state", "word " * 600)
    decide(page)
    error = page.inner_text("#error")
    assert "the state has" in error and "Allow truncation" in error and "--" not in error and "max_len" not in error
    page.check("#truncate")
    decide(page)
    assert page.is_hidden("#error") and "tokens cut from the state" in page.locator(".badge").first.inner_text()
    page.check("#is-json")
    page.press("#state", "Control+Enter")
    assert "not JSON" in page.inner_text("#error")
    page.locator("[name=id]").last.fill("team")
    page.fill("#state", '{"paid": true}')
    assert 'The id "team" appears twice' in page.inner_text("#code")


@pytest.mark.full
def test_a_key_is_asked_for_and_never_copied_or_kept(visit, keyed):
    page = visit(keyed)
    page.fill("#key", KEY)
    page.check("#is-json")
    page.fill("#state", '{"paid": true}')
    request, reply = decide(page)
    assert request["state"] == {"paid": True} and page.locator(".answer").count() == len(request["questions"])
    assert list(copied_answers(page, ADJUDGE_API_KEY=KEY)) == [reply["answers"]] * 2
    assert KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    assert "export ADJUDGE_API_KEY" in page.inner_text("#key-note") and page.is_visible("#key-note")
    page.click("[data-language=curl]")
    done = subprocess.run(["sh", "-c", page.inner_text("#code")], env={}, capture_output=True, text=True)
    assert done.returncode and "export ADJUDGE_API_KEY" in done.stderr


@pytest.mark.full
def test_the_work_outlasts_a_reload_and_a_visit_elsewhere(visit, server):
    page = visit(server)
    start = form(page)
    assert page.is_hidden("#reset")
    page.fill("#state", AWKWARD)
    page.check("#truncate")
    page.locator("[name=remove]").first.click()
    page.click("#add")
    page.locator("[name=instructions]").last.fill("It is late.")
    page.locator("[name=type]").first.select_option("choice")
    edited, (request, _) = form(page), decide(page)
    page.reload()
    assert form(page) == edited
    page.goto(f"{server.url}/health")
    page.go_back()
    assert form(page) == edited and decide(page)[0] == request
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#reset")
    assert form(page)[3:] == start[3:] and page.input_value("#state") == AWKWARD
    page.evaluate("for (const key of Object.keys(sessionStorage)) sessionStorage[key] = '{}'")
    page.reload()
    assert form(page) == start


@pytest.mark.full
def test_any_change_clears_answers_and_errors(visit, server):
    page = visit(server)
    for change in [
        lambda: page.fill("#state", "Another."),
        lambda: page.check("#truncate"),
        lambda: page.locator("[name=criteria]").first.fill("a\nb"),
        lambda: page.locator("[name=type]").first.select_option("score"),
        lambda: page.locator("[name=remove]").first.click(),
        lambda: page.click("#add"),
    ]:
        decide(page)
        assert page.locator(".answer").count()
        change()
        assert "has changed" in page.inner_text("#result") and not page.locator(".answer").count()
    page.click("#decide")
    page.get_by_role("alert").get_by_text("is blank").wait_for()
    page.locator("[name=instructions]").last.fill("It is late.")
    assert page.is_hidden("#error")
    page.locator("[name=id]").last.fill(" ")
    assert "has no id" in page.inner_text("#code")


@pytest.mark.full
def test_limits_are_explained_without_the_servers_flags(visit, keyed):
    enter_key(page := visit(keyed), KEY)
    page.select_option("#model", "other")
    for selector, text, words in [
        ("#state", "word " * 5_000, "this server's limit is 1,000"),
        ("#state", "word " * 20_000, "more than 50,000 bytes"),
        ("[name=criteria]", "\n".join(map(str, range(300))), "300 options"),
        ("[name=instructions]", "word " * 150, "the model's limit is"),
    ]:
        before = page.locator(selector).first.input_value()
        page.locator(selector).first.fill(text)
        decide(page)
        error = page.inner_text("#error")
        assert words in error and "--" not in error and "max_len" not in error
        page.locator(selector).first.fill(before)


@pytest.mark.full
def test_warnings_are_shown_as_text(visit, server):
    page = visit(server)
    page.route("**/v1/systemone", lambda route: route.continue_(post_data=route.request.post_data_json | {"<b>": 1}))
    page.fill("#state", "")
    _, reply = decide(page)
    empty, *others = page.locator(".warning").all_inner_texts()
    assert "state is empty" in empty and others == reply["warnings"] and "<b>" in others[0]


@pytest.mark.full
def test_the_chosen_model_outlasts_a_wrong_key_and_a_reload(visit, keyed):
    enter_key(page := visit(keyed), KEY)
    page.select_option("#model", "other")
    enter_key(page, "wrong")
    page.get_by_role("alert").get_by_text("key is wrong").wait_for()
    enter_key(page, KEY)
    assert decide(page)[1]["model"] == page.input_value("#model") == "other"
    page.reload()
    enter_key(page, KEY)
    assert decide(page)[1]["model"] == page.input_value("#model") == "other"


@pytest.mark.full
def test_the_page_starts_from_the_calibrated_questions_exactly_as_they_were_fitted(visit, keyed):
    page = visit(keyed)
    page.fill("#key", KEY)  # and at once Decide, before the list of models has come
    request, reply = decide(page)
    assert request["model"] == "small" and request["questions"] == CALIBRATED
    assert list(request["questions"]["team"]["criteria"]) == list(CALIBRATED["team"]["criteria"])
    assert page.locator(".badge").count() == len(reply["answers"]) == len(CALIBRATED)
    page.locator("[name=instructions]").first.fill("Who?")
    decide(page)
    assert "Reset" in page.inner_text("#error")
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#reset")
    assert decide(page) == (request, reply)


@pytest.mark.full
def test_a_calibration_that_lacks_its_questions_still_answers_the_first_decide(visit, small, calibration, tmp_path):
    stored = json.loads(calibration.read_text()) | {"version": 1}
    del stored["precision"], stored["budgets"]
    for rule in stored["questions"].values():
        del rule["question"]
    (tmp_path / "old.json").write_text(json.dumps(stored))
    with Server(small, "--device", "cpu", "--calibration", tmp_path / "old.json") as server:
        assert len(decide(visit(server))[1]["answers"]) == 3
