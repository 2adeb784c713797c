import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from support import pixels_of

from patchcore_cli import Detector, fit
from patchcore_cli.inference import ov

OUTPUT_NAMES = ["score", "anomaly", "map"]


def load_runtimes(session):
    """For each runtime that the manual names, a function from pixels to the outputs."""
    compiled = ov.Core().compile_model("model.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    runtimes = {
        "ONNX Runtime": lambda pixels: session.run(OUTPUT_NAMES, {"pixels": pixels}),
        "OpenVINO": lambda pixels: compiled(pixels).to_tuple(),
    }
    if cv2.getVersionMajor() >= 5:
        network = cv2.dnn.readNetFromONNX("model.onnx")

        def run_opencv(pixels):
            network.setInput(pixels)
            return network.forward(OUTPUT_NAMES)

        runtimes["OpenCV"] = run_opencv
    return runtimes


def assert_same(detector, images):
    onnx.checker.check_model("model.onnx")
    nodes = onnx.load("model.onnx").graph.node
    assert [node.op_type for node in nodes if "pixels" in node.input] == ["Cast"]
    session = onnxruntime.InferenceSession("model.onnx")
    runtimes = load_runtimes(session)
    for pixels in images:
        inspection = detector.inspect(pixels)
        for name, run_graph in runtimes.items():
            score, anomaly, heatmap = run_graph(pixels[None])
            assert score[0] == pytest.approx(inspection.result.score, rel=0.001), name
            assert anomaly[0] == (inspection.result.verdict == "anomaly"), name
            np.testing.assert_allclose(
                heatmap[0], inspection.map.heatmap(), atol=0.02 * detector.threshold, err_msg=name
            )
    return session.get_modelmeta().custom_metadata_map


@pytest.mark.parametrize(
    "changes",
    [
        {"whiten": 1},
        {"crop": 0.8, "resample": "bilinear", "roi": "roi.png", "reweight": True},
    ],
)
def test_the_graph_gives_the_same_score_verdict_and_map(cli, parts, tiny, changes):
    Image.fromarray(np.tri(128, k=40, dtype=np.uint8) * 255).save("roi.png")
    detector = Detector(fit(parts, config=tiny.replace(**changes)), tiny)
    assert cli("export", "--shape", "150x128").code == 0
    images = (np.array(Image.open(path).resize((150, 128))) for path in parts.glob("test/*/*.png"))
    facts = assert_same(detector, images)
    stated = [facts[f"input_{key}"] for key in ("channels", "size", "type", "black", "white")]
    assert stated == ["RGB", "150x128", "uint8", "0", "255"]


def test_a_tiled_twelve_bit_model_exports(cli, parts, train, tiny):
    def frame(path):
        return cv2.resize(pixels_of(path).astype(np.uint16) * 16, (701, 523))

    for path in sorted(train.iterdir())[16:]:
        path.unlink()
    for path in train.iterdir():
        cv2.imwrite(str(path), frame(path)[..., ::-1])
    detector = Detector(fit(train, config=tiny), tiny)
    assert (detector.model.extractor.framing.tiles > 1, cli("export").code) == (True, 0)
    facts = assert_same(detector, map(frame, parts.glob("test/*/000.png")))
    assert (facts["input_type"], facts["input_white"]) == ("uint16", "4095")


def test_what_it_cannot_express_is_refused(cli, model, parts, tiny):
    fit(parts, "auto.patchcore", tiny.replace(roi="auto"))
    assert cli("export", "-m", "auto.patchcore").refused("--roi auto")
    assert cli("export", "--shape", "900x100").refused("width / height")
    assert cli("export", "--shape", "90000x90000").refused("limit")
    assert cli("export", "--shape", "big").refused("900x600")
