import json
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from adjudge.tables import report
from tests.support.browser import chromium
from tests.support.checkpoints import random_laya
from tests.tables.helpers import QUESTIONS, example_texts, expected_cells, smallest_laya, write

TEXTS = example_texts()[:30]
TEAMS, LEVELS = QUESTIONS["team"]["criteria"], QUESTIONS["urgency"]["criteria"]
MARKUP = "<img src=x></td><script>f()</script>[red]\x1b[2J"


@pytest.fixture
def evaluate(run, monkeypatch):
    """Each question's figures. The plots take a while, so these tests leave the report empty."""
    monkeypatch.setattr(report, "render", lambda _: "")

    def evaluate(rows, *flags, **options):
        done = run("evaluate", write("in.csv", rows), "--json", *flags, **options)
        return {question["id"]: question for question in json.loads(done.stdout)["questions"]}

    return evaluate


def labelled(teams=TEAMS, levels=LEVELS, truths=("no", "yes"), header=("text", *QUESTIONS)):
    return [header, *([text, teams[i % 3], levels[i // 3 % 3], truths[i % 2]] for i, text in enumerate(TEXTS))]


def test_the_figures_are_those_of_the_answers(evaluate, oracle):
    found, rows = evaluate(labelled()), labelled()[1:]
    for column, (name, figures) in enumerate(found.items(), 1):
        cells = [expected_cells(oracle, row[0]) for row in rows]
        seen = [
            (row[column], each[name], float(each[f"{name}_probability"])) for row, each in zip(rows, cells, strict=True)
        ]
        pairs, options = Counter((label, answer) for label, answer, _ in seen), figures["options"]
        assert figures["confusion"] == [[pairs[label, answer] for answer in options] for label in options]
        assert figures["accuracy"]["count"] == sum(pairs[option, option] for option in options)
        gaps = Counter()
        for label, answer, probability in seen:
            gaps[int(10 * probability)] += probability - (label == answer)
        assert figures["calibration_error"] == pytest.approx(sum(map(abs, gaps.values())) / 30, abs=1e-4)
        wrong = sorted((probability for label, answer, probability in seen if label != answer), reverse=True)
        assert [round(each["probability"], 4) for each in figures["mistakes"]] == wrong[:10]
        assert (figures["coverage"][-1]["count"], figures["coverage"][-1]["total"]) == (len(wrong), 30)
    assert list(found) == list(QUESTIONS)


@pytest.mark.parametrize(
    "spelling",
    [
        {"teams": [" Billing", "TECHNICAL ", "shipping\xa0"], "header": ["Text ", " TEAM", "Urgency", "refund "]},
        {"truths": ["FALSE", "TRUE"], "levels": ["Can  Wait", "this_week", "TODAY"]},
        {"truths": [0, 1], "levels": [0, 1, 2]},
        {"truths": ["0.0", " Y"], "levels": [0.0, 1.0, "2,0"]},
    ],
)
def test_labels_as_people_spell_them(evaluate, spelling):
    assert evaluate(labelled(**spelling)) == evaluate(labelled())


def test_an_unclear_label_is_named(run):
    def refusal(**spelling):
        return run("evaluate", write("in.csv", labelled(**spelling)), status=1).stderr

    assert "line 3: 'tech' is not one answer to 'team'; use 'billing'" in refusal(teams=["billing", "tech", ""])
    assert "or a number from 0 to 2" in refusal(levels=[1, 2, 3])
    assert "'maybe'" in refusal(truths=["maybe", "yes"])
    assert "name one after each question" in refusal(header=["text", "a", "b", "c"])
    write("questions.json", {"urgency": {"type": "score", "criteria": ["1 star", "2 stars", "3 stars"]}})
    assert "'1' is not one answer" in refusal(levels=[1, 2, 2])
    assert "holds labels" in run("evaluate", "in.csv", "--text-column", "urgency", status=1).stderr


def test_blank_labels_and_failed_rows_are_left_out(evaluate):
    found = evaluate([*labelled(teams=["billing", "", ""], levels=[""] * 3), ["", "billing", "", "no"]], status=1)
    assert {name: each["accuracy"]["total"] for name, each in found.items()} == {"team": 10, "refund": 30}


def test_a_question_that_is_always_answered_alike_is_pointed_out(evaluate):
    assert not any("whatever the text" in warning for warning in evaluate(labelled())["refund"]["warnings"])
    weights = load_file(path := smallest_laya(Path("deaf")) / "model.safetensors")
    weights["encoder.layers.0.attn.Wo.weight"][:] = 0
    save_file(weights, path)
    assert "always answered 'no', whatever the text" in evaluate(labelled(), model="deaf")["refund"]["warnings"][0]


def test_a_choice_that_flips_with_the_order_is_pointed_out(evaluate, oracle):
    turned = {"team": QUESTIONS["team"] | {"criteria": TEAMS[::-1]}}
    flips = sum(expected_cells(oracle, text)["team"] != expected_cells(oracle, text, turned)["team"] for text in TEXTS)
    assert flips and any(f"changed {flips} of 30" in warning for warning in evaluate(labelled())["team"]["warnings"])
    parallel = random_laya(Path("parallel"), agent={"option_layout": "parallel"})
    assert not any("order" in warning for warning in evaluate(labelled(), model=parallel)["team"]["warnings"])


def test_the_commonest_label_is_named_when_it_does_better(evaluate, oracle):
    answers = [expected_cells(oracle, text)["team"] for text in TEXTS]
    rarest = min(TEAMS, key=answers.count)
    warnings = evaluate(labelled(teams=[rarest] * 3))["team"]["warnings"]
    assert any(f"{rarest!r} gets 30 of 30 right, and the model gets {answers.count(rarest)};" in w for w in warnings)


@pytest.fixture
def agreeing(oracle):
    """A table whose `refund` is labelled as the model answers, and whose `team` never is."""
    rows = [["text", "team", "refund"]]
    for text in example_texts()[:70]:
        cells = expected_cells(oracle, text)
        rows.append([text, next(team for team in TEAMS if team != cells["team"]), cells["refund"]])
    return rows


def test_the_threshold_is_that_of_calibrate_with_or_without_its_file(evaluate, run, agreeing):
    plain = evaluate(agreeing)
    run("calibrate", "in.csv", "--output", "fit.json")
    stored = json.loads(Path("fit.json").read_text())["questions"]["refund"]
    for found in plain, evaluate(agreeing, "--calibration", "fit.json"):
        cut = found["refund"]["threshold"]
        assert (cut["value"], cut["automated"], cut["mistakes"]) == (stored["threshold"], stored["accepted"], 0)
        assert cut["error_bound"] == pytest.approx(1 - 0.05 ** (1 / 70))
        assert found["team"]["threshold"]["value"] is None and "label more rows" in found["team"]["threshold"]["advice"]
    assert "--max-error 0.1`" in evaluate(agreeing[:31])["refund"]["threshold"]["advice"]
    others = evaluate(labelled(), "--calibration", "fit.json")
    assert "over the target of 5%" in others["refund"]["threshold"]["advice"]
    assert "lacks this question" in others["urgency"]["threshold"]["advice"]


@pytest.mark.full
def test_the_report_states_its_thresholds_and_reads_on_a_phone(run, agreeing):
    run("evaluate", write("in.csv", agreeing))
    with chromium() as browser:
        page = browser.new_page()
        page.goto(Path("in-report.html").resolve().as_uri())
        for width in 390, 800, 1280:
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
            assert page.evaluate("[...document.querySelectorAll('.cards')].every(t => t.offsetWidth < innerWidth)")
            assert min(cell.bounding_box()["width"] for cell in page.locator("td.text").all()) > 240
        team, refund = page.locator(".threshold").all_inner_texts()
        assert "No threshold" in team and "label more rows" in team
        assert "Threshold 0.0000 automates 70 of 70 rows (100.0%), and 0 of those are wrong" in refund
        assert "mistakes: 10 of 70" in page.inner_text("main")
        assert "the commonest label does better" in page.inner_text("main")


@pytest.fixture
def marked_up(run):
    """The terminal summary and the report of a table with markup in every place."""
    write("questions.json", {MARKUP: {"type": "choice", "instructions": MARKUP, "criteria": [MARKUP, "$b$"]}})
    done = run("evaluate", write("<b>.csv", [["text", MARKUP], [MARKUP, MARKUP], [MARKUP, "$b$"]]))
    return done.stdout, Path("<b>-report.html").resolve()


def test_the_report_is_self_contained_and_markup_stays_text(marked_up):
    summary, path = marked_up
    assert "accuracy 50.0% (95% interval 1.3% to 98.7%)" in summary and "[red]" in summary and "\x1b" not in summary
    tags, links, texts, parser = Counter(), [], [], HTMLParser()

    def start(tag, attributes):
        tags[tag] += 1
        links.extend(value for name, value in attributes if name.endswith(("href", "src")))

    parser.handle_starttag, parser.handle_data = start, texts.append
    parser.feed(path.read_text("utf-8"))
    assert tags["svg"] == 2 and not tags.keys() & {"img", "script", "link"}
    assert all(link.startswith("#") for link in links) and texts.count(MARKUP) >= 6


@pytest.mark.full
def test_the_report_in_a_browser(marked_up):
    with chromium() as browser:
        page, requests = browser.new_page(), []
        page.on("request", requests.append)
        page.goto(marked_up[1].as_uri())
        assert len(requests) == 1 and page.title() == "smallest on <b>.csv"
        assert page.text_content("td.text") == MARKUP
        assert [plot.bounding_box()["height"] > 200 for plot in page.locator("svg").all()] == [True, True]
