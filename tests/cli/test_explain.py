import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

from opera_cli.page import ticks
from opera_kernels import rewards
from tests.cli.support import EXAMPLES, ROW, parse_jsonl, traces, write_jsonl

MARKUP = (
    "</p></style></script><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"
    "<!-- {{ 7 * 7 }} &amp; <b>"
)
STEPS = [f"{'但' if number % 3 == 0 else ''}{number}" for number in range(100)]
AWKWARD = [
    ROW | {"completion": "<think>" + "\n\n".join(STEPS) + "</think>十二"},
    ROW | {"completion": "<think>Wait, " + "x" * 300 + "</think>" + "y" * 300},
    ROW | {"completion": "<think></think>12"},
    ROW | {"completion": "<think>But " + "x y " * 1000 + "</think>12"},
    {"group": MARKUP, "prompt": MARKUP, "reference": MARKUP, "completion": f"<think>But {MARKUP}</think>{MARKUP}"},
]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def explain(cli, browser, tmp_path):
    """Opens the page for some rows, and checks at the end that it asked for nothing else and logged no fault."""
    page, seen, out = browser.new_page(viewport={"width": 1400, "height": 900}), [], tmp_path / "page.html"
    page.on("request", lambda request: seen.append(request.url))
    page.on("console", lambda message: seen.append(message.text))
    page.on("pageerror", seen.append)

    def open_page(rows, *flags):
        outcome = cli("explain", write_jsonl(tmp_path / "in.jsonl", rows), "--out", out, *flags)
        assert outcome[:2] == (0, ""), outcome.err
        page.goto(out.as_uri())
        return page

    yield open_page
    page.close()
    assert seen == [out.as_uri()]


def each(locator, expression):
    return locator.evaluate_all(f"all => all.map(it => {expression})")


def test_traces_stand_side_by_side_in_rank_order_with_their_curves(explain, model, tokenizer):
    rows = parse_jsonl(EXAMPLES.read_text(encoding="utf-8"))[:8]
    columns = ([row[name] for row in rows] for name in ("prompt", "completion", "reference"))
    scores, profiles = rewards.profile(model, tokenizer, *columns)
    page = explain(rows)
    for group, members in zip(page.locator(".group").all(), scores.groups, strict=True):
        cards = group.locator(".trace")
        ranked = sorted(members, key=lambda index: -scores[index].reward)
        assert each(cards, "it.dataset.row - 1") == ranked
        assert len(set(each(cards, "it.offsetTop"))) == 1
        levels = each(cards.first.locator(".level"), "[+it.textContent.replace('−', '-'), it.y.baseVal[0].value]")
        (low, low_y), *_, (high, high_y) = levels
        for card, profile in zip(cards.all(), (profiles[index] for index in ranked), strict=True):
            heights = each(card.locator("circle"), "it.cy.baseVal.value")
            read_off = [low + (y - low_y) / (high_y - low_y) * (high - low) for y in heights]
            assert read_off == pytest.approx(profile.logprobs, abs=0.02)
            kinds = [("plain", "keyword", "productive")[step.keyword + step.productive] for step in profile.steps]
            assert each(card.locator("circle"), "it.classList[0]")[1:] == kinds
            assert each(card.locator("li"), "it.className") == kinds
            assert card.locator("li .text").all_text_contents() == [step.text for step in profile.steps]


def test_awkward_traces_stay_text_and_stay_readable(explain):
    page = explain(AWKWARD)
    assert page.locator(".group").last.locator("bdi, .text").all_text_contents() == [
        *[MARKUP] * 3,
        f"But {MARKUP}",
        MARKUP,
    ]
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0) and page.title() != "ran"
    assert page.locator('[data-row="4"] .rank, [data-row="4"] .status').all_text_contents() == ["unranked", "too_long"]

    long = page.locator('[data-row="1"]')
    assert long.locator("li .text").all_text_contents() == STEPS
    assert long.locator("mark").all_text_contents() == ["但"] * 34
    for width, step in [(1400, 90), (340, 20)]:
        page.set_viewport_size({"width": width, "height": 900})
        assert each(page.locator("html, .trace, .steps, .scroll"), "it.scrollWidth - it.clientWidth").count(0) == (
            page.locator("html, .trace, .steps, .scroll").count()
        )
        assert long.bounding_box()["height"] < 900
        long.locator(f'g[data-step="{step}"] rect').hover(force=True)
        text, window = long.locator("li.current").bounding_box(), long.locator(".steps").bounding_box()
        assert long.locator("li.current .text").text_content() == STEPS[step - 1]
        assert window["y"] <= text["y"] <= window["y"] + window["height"] - text["height"]


def test_another_reward_and_the_first_groups_only(explain):
    page = explain(traces(groups=3, size=3), "--reward", "jepo", "--max-groups", 2)
    assert "the first 2 of 3 groups" in page.locator(".facts").text_content()
    assert each(page.locator(".menus a"), "it.hash") == each(page.locator(".group"), "'#' + it.id")
    shown = page.locator(".group").last.locator("dt:text('advantage') + dd").all_text_contents()
    advantages = [float(text.replace("−", "-")) for text in shown]
    assert len(advantages) == 3 and advantages == sorted(advantages, reverse=True)


@given(st.floats(-1e5, 0), st.floats(0.1, 1e5))
def test_an_axis_has_a_few_even_ticks_inside_its_range(low, span):
    levels = ticks(low, low + span)
    assert 2 <= len(levels) <= 6 and low - 1e-6 <= levels[0] and levels[-1] <= low + span + 1e-6
    assert math.isclose(levels[-1] - levels[0], (levels[1] - levels[0]) * (len(levels) - 1), rel_tol=1e-6)
