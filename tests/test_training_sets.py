import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import texture, write_images

from patchcore_cli import PatchcoreError, load_config
from patchcore_cli.data.labels import find_verdicts
from patchcore_cli.data.training_set import discover_training_images
from patchcore_cli.demo import draw_part


def files(*names):
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).touch()
    return [Path("data", name) for name in names]


@given(
    st.sampled_from(
        [
            *((name, True) for name in ("good", "ok", "pass", "defect free", "no defect")),
            *((name, False) for name in ("ng", "not ok", "fail", "anomalies", "abnormal")),
            *((name, None) for name in ("bypass", "hook", "ring", "goodyear", "left")),
        ]
    ),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from("_- "),
    st.sampled_from(["{}", "{} 12", "cam2 {}", "0 {}", "{}007"]),
)
def test_a_name_says_the_same_in_any_spelling(example, case, gap, pattern):
    name, verdict = example
    assert find_verdicts(case(pattern.format(name)).replace(" ", gap)) == {verdict} - {None}


@pytest.mark.parametrize(
    ("good", "other"),
    [
        ("pass/1.png", "fail/1.png"),
        ("good/1.png", "scratch/1.png"),
        ("line1/OK/1.png", "line1/dent/1.png"),
        ("Good/1.png", "1.png"),
        ("fine/1.png", "test/1.png"),
        ("fine/1.png", "x/Defect/1.png"),
        ("good/1.png", "root_pass_crack/1.png"),
        ("ok_parts/1.png", "N.OK/1.png"),
        ("good/1.png", "No.1 NG/1.png"),
        ("teil_ok/1.png", "teil_nicht_ok/1.png"),
        ("good_parts/1.png", "scratch/1.png"),
        ("part1_OK.jpg", "part2_N.OK.jpg"),
        ("normal-1.jpg", "anomaly-1.jpg"),
        ("part1_OK.jpg", "part2_scratch.jpg"),
    ],
)
def test_sorted_photos_are_never_learned_whole(good, other):
    good, other = files(good, other)
    for data in ("data", ["data/*"], sorted(Path("data").iterdir())):
        with pytest.raises(PatchcoreError, match="good images only"):
            discover_training_images(data)
    assert discover_training_images(good) == [good]
    assert set(discover_training_images("data", keep=[str(other)])) == {good, other}


@pytest.mark.parametrize(
    "names",
    [
        ("monday/1.png", "tuesday/1.png"),
        ("good/1.png", "OK/2.png"),
        ("left_good/1.png", "right_good/2.png"),
        ("test_0001.png", "test_0002.png"),
        ("face_mask_1.png", "face_mask_2.png"),
        ("3f0bad12-aaaa-4bad-8bad-0123456789ab.png", "x.png"),
    ],
)
def test_photos_that_are_not_sorted_are_all_learned(names):
    assert set(files(*names)) == set(discover_training_images("data"))


def test_the_way_on_is_photos_or_nothing():
    files("1.png", "test-images/1.png")
    with pytest.raises(PatchcoreError, match="good images only, or confirm"):
        discover_training_images("data")
    shutil.move("data/1.png", files("photos/1.png")[0])
    with pytest.raises(PatchcoreError, match="such as data/photos"):
        discover_training_images("data")
    assert files("Train/OK/1.png") == discover_training_images("data")


def test_data_takes_files_folders_and_patterns(cli, train, good, tiny_yaml):
    fit = ("fit", "-c", tiny_yaml, "--force", "--data")
    assert "11 images" in cli(*fit, train / "00*.png", train / "011.png").err
    assert "24 images" in cli(*fit, train, "--data", train / "000.png").err
    assert cli(*fit, train, "typo").refused("no such file or folder: typo")
    Path("c.yaml").write_text("data: [a, b]")
    assert load_config("c.yaml").data == ("a", "b")


def test_an_update_refuses_a_sorted_folder_too(cli, model, parts):
    before = model.read_bytes()
    assert cli("update", parts / "test").refused("not named as good", "--force")
    assert model.read_bytes() == before


def draw_parts(seeds, defect="good"):
    return [draw_part(np.random.default_rng([13, seed]), 128, defect, play=0)[0] for seed in seeds]


def add_fixed_mark(image):
    image[58:68, 88:98] = (20, 60, 255)
    return image


@pytest.mark.parametrize(
    ("normal", "anomalous", "defects"),
    [
        ("良品", "不良品", draw_parts(range(30, 36), "stain")),
        ("line1/gut", "line1/schlecht", draw_parts(range(30, 54), "stain")),
        ("0", "1", list(map(add_fixed_mark, draw_parts(range(30, 46))))),
    ],
    ids=["few", "half", "recurring"],
)
def test_subdirectory_of_defects_stops_the_fit(cli, tiny_yaml, normal, anomalous, defects):
    write_images(f"data/{normal}", draw_parts(range(16)))
    write_images(f"data/{anomalous}", defects)
    fit = ("fit", "--data", "data", "-c", tiny_yaml)
    outcome = cli(*fit)
    assert outcome.refused(f"images in data/{anomalous} differ from those in data/{normal}")
    assert f"data/{normal}: 16 training images" in outcome.err
    assert not Path("model.patchcore").exists()
    assert cli(*fit, "--keep", f"data/{anomalous}").code == 0


def test_subdirectories_of_batches_and_products_are_learned(cli, tiny_yaml):
    write_images("data/monday", draw_parts(range(12)))
    write_images("data/tuesday", [(0.9 * x).astype(np.uint8) for x in draw_parts(range(12, 24))])
    write_images("data/cloth", [texture(128, 128, seed) for seed in range(12)])
    assert cli("fit", "--data", "data", "-c", tiny_yaml).code == 0
