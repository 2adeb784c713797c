"""How labels are read, and what `update --labels` does with them."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_images

from patchcore_cli import PatchcoreError
from patchcore_cli.data.label_sources import read_labels
from patchcore_cli.data.labels import parse_directory_label, parse_label
from patchcore_cli.demo import draw_part

MIXED_LABELS = ["root_pass_crack", "N.OK", "N/OK", "nicht ok", "scratch near OK stamp", "No.1 NG"]
NORMAL_LABELS = ["good", "OK", "O.K.", "0_good", "Pass", "defect-free", "NoDefect", "\uff2f\uff2b"]


def write_table(*rows, header="path,label"):
    Path("labels.csv").write_text("\n".join([header, *rows]))
    return Path("labels.csv")


def write_normal_images(directory, count):
    generators = (np.random.default_rng([11, seed]) for seed in range(count))
    images = [draw_part(generator, 128, play=0)[0] for generator in generators]
    return sorted(write_images(directory, images).iterdir())


def get_metadata(cli):
    return cli("info", "--format", "json").json


@pytest.mark.parametrize("text", NORMAL_LABELS)
def test_whole_normal_label_is_normal(text):
    assert parse_label(text).is_normal


@given(
    st.sampled_from(NORMAL_LABELS),
    st.text(st.characters(categories=["L"]), min_size=1, max_size=8),
    st.sampled_from(" _-./"),
    st.booleans(),
)
def test_normal_word_with_another_word_is_never_normal(normal, word, separator, is_first):
    words = (normal, word) if is_first else (word, normal)
    is_same_word = word.lower() in ("s", "ay", "ed", "free")  # As in "good s" or "Pass ed".
    assert is_same_word or not parse_label(separator.join(words)).is_normal


@pytest.mark.parametrize("text", MIXED_LABELS)
def test_mixed_label_is_learned_and_counted_as_a_defect(cli, model, bad, parts, text):
    outcome = cli("update", "--labels", write_table(f"{bad},{text}"))
    assert (outcome.code, f'"{text}": 1 image read as defective' in outcome.err) == (0, True)
    assert (get_metadata(cli)["taught"], get_metadata(cli)["added"]) == (["stain/000.png"], [])
    shutil.copytree(parts / "test/chip", Path("set/test", text.replace("/", "-")))
    metrics = cli("evaluate", "--data", "set", "--format", "json").json
    assert (metrics["good"], metrics["defective"]) == (0, 4)


@pytest.mark.parametrize("text", ["i.O.", "false alarm", "none", "?", "unsure"])
def test_new_defect_type_with_only_normal_scores_stops_the_update(cli, model, bad, text):
    before = model.read_bytes()
    rows = [f"{path},{text}" for path in write_normal_images("new", 2)]
    assert cli("update", "--labels", write_table(*rows, f"{bad},stain")).refused(text, "good")
    assert model.read_bytes() == before


def test_stated_verdict_lets_a_missed_defect_have_a_new_type(cli, model):
    write_normal_images("labels/defective/hairline", 1)
    assert cli("update", "--labels", "labels").code == 0
    assert get_metadata(cli)["defect_types"] == ["hairline"]


def test_refused_image_does_not_block_the_other_labels(cli, model, parts, bad):
    normal = write_normal_images("new", 2)
    rows = [f"{bad},good,", f"{parts}/test/chip/000.png,defective,chip"]
    table = write_table(*rows, *(f"{p},good," for p in normal), header="path,verdict,defect_type")
    outcome = cli("update", "--labels", table)
    assert outcome.refused("other labels were applied", "1 image")
    metadata = get_metadata(cli)
    assert metadata["added"] == [str(path.absolute()) for path in normal]
    assert (metadata["defect_types"], cli("score", bad).code) == (["chip"], 1)
    assert cli(*shlex.split(outcome.err.rpartition("with: patchcore")[2])).code == 0
    assert get_metadata(cli)["added"][2:] == [str(bad)]


def test_images_without_a_label_are_reported(cli, model, bad, good):
    Path("labels/stain").mkdir(parents=True)
    shutil.copy(bad, "labels/stain")
    shutil.copy(good, "labels/top.png")
    for source in ("labels", write_table(f"{bad},stain", "labels/top.png,")):
        outcome = cli("update", "--labels", source)
        assert "left out 1 image without a label" in outcome.err
        assert (outcome.code, "labels/top.png" in outcome.err) == (0, True)


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("path,verdict,defect_type", "a.png,good,dent", "contradicts"),
        ("path,verdict,defect_type", "a.png,defective,OK", "contradicts"),
        ("path,verdict,defect_type", "a.png,,dent", "write good or defective"),
        ("path,verdict", "a.png,nicht ok", "write good or defective"),
        ("path,verdict,score", "a.png,ok,1.02", "the model's own"),
        ("path,label", ",dent", "path is blank"),
    ],
)
def test_contradictory_row_is_named(header, row, message):
    with pytest.raises(PatchcoreError, match=f"row 2: .*{message}"):
        read_labels(write_table(row, header=header))


def test_nested_directories_give_a_verdict_and_a_type():
    assert parse_directory_label(["OK", "S0001"]).is_normal
    assert parse_directory_label(["NG", "AK", "S0001"]).defect_type == "AK"
    for names in (["good", "NG"], ["camera1", "good"]):
        with pytest.raises(PatchcoreError, match="conflicting labels"):
            parse_directory_label(names)


def test_repeated_labels_are_an_empty_update(cli, model, bad, good):
    before = model.read_bytes()
    table = write_table(
        f"{bad},NG,stain", "gone.png,OK,", f"{good},OK,", header="Path,Verdict,Defect Type"
    )
    for _ in range(2):
        assert cli("update", "--labels", table, "--skip-bad").code == 0
    assert get_metadata(cli)["defect_types"] == ["stain"]
    assert cli("update", "--undo").code == cli("update", "--undo").code == 0
    assert model.read_bytes() == before


def test_bad_refuses_a_subdirectory_that_may_be_normal(cli, model):
    write_normal_images("review/good_parts", 1)
    assert cli("update", "--bad", "review").refused("good_parts", "named like good")
