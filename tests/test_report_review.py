"""The report page in Chromium, with real key and mouse input."""

import csv
import json
import os
import random
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support import CHROMIUM, shell

from patchcore_cli.cli.main import run

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")

HTML_FILE_NAME = "<img src=x onerror=document.title=1><!--<script>.png"
GOOD = ("good", "")
DEFECTIVE = ("defective", "")


@pytest.fixture(scope="module")
def browser():
    flags = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags.split())


@pytest.fixture
def page(browser):
    """A page with empty storage and a stopped clock, so that machine load is no typing pause."""
    with browser.new_context() as context:
        context.clock.set_fixed_time(0)
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
    assert errors == []


@pytest.fixture(scope="module")
def report_path(tmp_path_factory, fitted, parts):
    path = tmp_path_factory.mktemp("report") / "report.html"
    assert run(["report", str(parts / "test"), "-m", str(fitted), "-o", str(path)]) == 0
    return path


@pytest.fixture
def review_page(page, report_path):
    """The report, with its first image open for review."""
    open_report(page, report_path)
    open_image(page, 0)
    return page


def open_report(page, path="report.html"):
    page.goto(Path(path).absolute().as_uri())


def open_image(page, index):
    page.locator("figure").nth(index).click()


def get_texts(page, selector):
    return page.locator(selector).all_text_contents()


def send_keys(page, keys):
    """Press each of the space-separated `keys`. A lowercase word is typed letter by letter."""
    for key in keys.split():
        if key.islower():
            page.keyboard.type(key)
        else:
            page.keyboard.press(key)


def download_csv(page, path="labels.csv"):
    page.keyboard.press("Escape")
    with page.expect_download() as download:
        page.click("#save")
    assert download.value.suggested_filename == "labels.csv"
    download.value.save_as(path)
    with open(path, encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["path", "verdict", "defect_type", "checksum"]
    return rows


def download_marks(page):
    """Return the CSV's (verdict, defect_type) pairs by gallery index."""
    if page.is_disabled("#save"):
        return {}
    paths = [card["file"] for card in json.loads(page.text_content("#cards"))]
    return {paths.index(row[0]): (row[1], row[2]) for row in download_csv(page)}


def get_center(page, selector):
    box = page.locator(selector).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("d n dent Enter", {0: ("defective", "dent")}),
        ("g u", {}),
        ("g g u", {}),
        ("d g u", {0: DEFECTIVE}),
        ("d u g", {0: GOOD}),
        ("d n dent Enter u", {0: DEFECTIVE}),
        ("gouge Enter u", {}),
        ("n dent Enter g", {0: GOOD}),
        ("n dent Enter d", {0: ("defective", "dent")}),
        ("n dent Enter n chip Enter", {0: ("defective", "chip")}),
        ("n dent ArrowRight g", {0: ("defective", "dent"), 1: GOOD}),
        ("n det ArrowLeft n Escape", {0: ("defective", "dent")}),
        ("n dent ArrowRight Control+z", {0: ("defective", "dent")}),
        ("G ArrowRight D ArrowRight v g ArrowLeft u", {0: GOOD, 2: GOOD}),
        ("Tab Tab Space ArrowRight Space Enter", {0: GOOD}),
    ],
)
def test_key_sequence_marks_only_displayed_image(review_page, keys, expected):
    send_keys(review_page, keys)
    assert download_marks(review_page) == expected


def test_name_typed_without_shortcut_marks_displayed_image_defective(review_page):
    names = ["dent", "gouge", "burn", "vug", "dull", "uneven", "Gap", "bad coating", "good", "ok"]
    for index, name in enumerate(names):
        review_page.keyboard.type(name)
        send_keys(review_page, "Enter ArrowRight" if index % 2 else "ArrowRight")
    send_keys(review_page, "dug Enter")
    expected = {index: ("defective", name) for index, name in enumerate([*names, "dug"])}
    assert download_marks(review_page) == expected


def test_random_words_never_mark_an_image_good(review_page):
    generator = random.Random(0)
    for _ in range(14):
        word = "".join(generator.choices("gggduvno", k=generator.randint(2, 5)))
        send_keys(review_page, f"{word} Enter ArrowRight")
    verdicts = {index: mark[0] for index, mark in download_marks(review_page).items()}
    assert verdicts == dict.fromkeys(range(14), "defective")


def test_shortcut_before_typing_pause_is_not_part_of_name(review_page):
    send_keys(review_page, "d")
    review_page.clock.set_fixed_time(2)
    send_keys(review_page, "gouge Enter")
    assert download_marks(review_page) == {0: ("defective", "gouge")}


def test_held_key_acts_once(review_page):
    for key, following_keys in [
        ("g", "ArrowRight d g"),
        ("u", "ArrowRight"),
        ("n", "dent"),
        ("Enter", "ArrowRight"),
    ]:
        for _ in range(4):
            review_page.keyboard.down(key)
        review_page.keyboard.up(key)
        send_keys(review_page, following_keys)
    assert download_marks(review_page) == {0: GOOD, 1: DEFECTIVE, 2: ("defective", "dent")}


def test_double_click_on_button_acts_once(review_page):
    review_page.dblclick("#good")
    review_page.click("#next")
    for selector in ("#defective", "#good", "#undo", "#close"):
        review_page.dblclick(selector)
    assert review_page.is_hidden("#review")
    assert download_marks(review_page) == {0: GOOD, 1: DEFECTIVE}


def test_double_click_on_gallery_image_does_not_activate_button(review_page):
    x, y = get_center(review_page, "#good")
    send_keys(review_page, "Escape")
    review_page.mouse.dblclick(x, y)
    assert review_page.is_visible("#review")
    send_keys(review_page, "Space Enter")
    assert download_marks(review_page) == {}


def test_marks_and_undo_history_survive_reload(review_page):
    send_keys(review_page, "d g ArrowRight n dent")
    review_page.click("#next")
    send_keys(review_page, "g ArrowRight n chip")
    review_page.reload()
    expected = {0: GOOD, 1: ("defective", "dent"), 2: GOOD, 3: ("defective", "chip")}
    assert download_marks(review_page) == expected
    assert review_page.text_content("#hint") == "Marked 2 good and 2 defective."
    open_image(review_page, 0)
    send_keys(review_page, "u")
    assert download_marks(review_page) == expected | {0: DEFECTIVE}


def test_two_tabs_share_marks(review_page, report_path):
    second_page = review_page.context.new_page()
    open_report(second_page, report_path)
    send_keys(review_page, "d")
    expect(second_page.locator("#save")).to_be_enabled(timeout=60_000)
    open_image(second_page, 1)
    send_keys(second_page, "g")
    assert download_marks(second_page) == {0: DEFECTIVE, 1: GOOD}


def test_unavailable_storage_shows_warning_and_keeps_marks_in_memory(page, report_path):
    page.add_init_script("Object.defineProperty(window, 'localStorage', {get() { throw 0; }})")
    open_report(page, report_path)
    open_image(page, 0)
    send_keys(page, "d")
    assert page.is_visible("#storage-warning")
    assert download_marks(page) == {0: DEFECTIVE}


def test_marks_do_not_apply_to_another_report_or_image(cli, model, good, bad, page):
    shutil.copy(good, "part.png")
    assert cli("report", "part.png").code == 0
    open_report(page)
    open_image(page, 0)
    send_keys(page, "g")
    for source, report, expected in [
        (good, "other.html", {}),
        (bad, "report.html", {}),
        (good, "report.html", {0: GOOD}),
    ]:
        shutil.copy(source, "part.png")
        assert cli("report", "part.png", "-o", report).code == 0
        open_report(page, report)
        assert download_marks(page) == expected


def test_unreadable_image_gets_no_mark_and_filter_is_fixed_during_review(cli, model, good, page):
    assert cli("report", "missing.png", good).refused("1 of 2")
    open_report(page)
    open_image(page, 0)
    send_keys(page, "g dent v ArrowRight d Escape")
    page.select_option("#verdict", "marked")
    open_image(page, 0)
    send_keys(page, "u g")
    assert [row[:3] for row in download_csv(page)] == [[str(good), "good", ""]]


def test_gallery_pages_filters_and_escapes_text(cli, model, parts, bad, page):
    shutil.copy(bad, HTML_FILE_NAME)
    os.utime(HTML_FILE_NAME, (0, 86400 * 365))
    directories = [shutil.copytree(parts / "test", f"batch{index}") for index in range(7)]
    assert cli("report", HTML_FILE_NAME, *directories, "--title", "<b>Line 2").code == 0
    open_report(page)
    assert page.locator("figure").count() == 100
    page.click("#more")
    assert page.locator("figure").count() == 113
    page.select_option("#verdict", "anomaly")
    assert set(get_texts(page, "figure b")) == {"anomaly"}
    image_sources = set()
    for view in ("photo", "heatmap", "explanation"):
        page.select_option("#view", view)
        image_sources.add(page.get_attribute("figure img", "src"))
    assert len(image_sources) == 3
    paths = get_texts(page, "figure small")
    assert sum(map(int, get_texts(page, "#reasons td + td"))) == len(paths)
    assert HTML_FILE_NAME in paths
    assert page.title() == "<b>Line 2"
    page.check("#grouped")
    assert page.locator("#gallery h2").count() >= 2
    assert page.locator("#yield .ok").count() == 2
    assert page.text_content("#yield + div").strip().startswith("197")
    assert "model.patchcore" in page.text_content("#about")


def test_downloaded_csv_updates_model(cli, model, parts, bad, page):
    shutil.copytree(parts / "test/good", "test/good")
    Path("test/dent").mkdir()
    missed = shutil.move("test/good/003.png", 'test/dent/=a,"b".png')
    shutil.copy(bad, "test/good/rare.png")
    assert cli("report", "test").code == 0
    open_report(page)
    assert get_texts(page, "figure mark") == ["missed", "false alarm"]
    assert get_texts(page, "#key b") == ["■ defective", "■ good"]
    page.select_option("#verdict", "missed")
    assert get_texts(page, "figure small") == [missed]
    page.select_option("#verdict", "all")
    open_image(page, 0)
    assert page.locator("#large").bounding_box()["width"] > 400
    page.keyboard.type("n-deep, dent")
    send_keys(page, "Enter ArrowRight g")
    assert page.locator("#large rect").count() > 0
    Path("downloads/test/good").mkdir(parents=True)
    shutil.copy(parts / "test/good/001.png", "downloads/test/good/rare.png")
    download_csv(page, "downloads/labels.csv")
    update = ("update", "--labels", "downloads/labels.csv", "--force")
    shutil.copy(parts / "test/good/002.png", "test/good/rare.png")
    assert cli(*update).refused("rare.png", "that was reviewed")
    shutil.copy(bad, "test/good/rare.png")
    assert cli(*update).code == 0
    records = cli("score", missed, "test/good/rare.png").records
    assert [(record["verdict"], record.get("defect_type")) for record in records] == [
        ("anomaly", "-deep, dent"),
        ("ok", None),
    ]


def test_suggested_command_runs_as_shown(cli, fitted, parts, page):
    model_path = shutil.copy(fitted, "line  2's $model.patchcore")
    defect_path = shutil.copy(parts / "test/good/003.png", "defect.png")
    assert cli("report", defect_path, "-m", model_path).code == 0
    open_report(page)
    open_image(page, 0)
    page.keyboard.type("scratch near OK stamp")
    download_csv(page)
    shell(page.inner_text("#command"))
    [record] = cli("score", defect_path, "-m", model_path).records
    assert (record["verdict"], record["defect_type"]) == ("anomaly", "scratch near OK stamp")
