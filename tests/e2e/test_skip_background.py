"""skip_background through the server, on each API and command.

tests/kernels/graph/skip_background_test.cc has the region's growth over random windows.
"""

import itertools
import json
import re

import nibabel
import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton

import cuboid
import http_calls
import predicting
from accelerating import cache  # noqa: F401
from command_line import CommandLine
from onnx_graphs import Net
from pipeline_folders import Pipelines, step, windows

SHAPE, SIDE = (72, 56, 64), 16
PARAMETERS = {"window": "16,16,16", "overlap": "0.5", "blend": "gaussian", "mirror": True}
NNUNET = {
    "overlap": 0.5,
    "blend": "gaussian",
    "rule": "nnunet",
    "sums": "fp16",
    "mirror": [0, 1, 2],
}
BRIGHT, DARK = np.s_[20:25, 12:14, 42:45], np.s_[58:62, 44:45, 11:13]
# At half overlap there are 8 x 6 x 7 windows, and 5 x 4 x 4 of them cover the scan.
WINDOWS, LOOKS = 336, 80


def network(bias=(8, 0, 0), ending=None, outputs=1):
    """The last channel but one finds what is bright, and the last what is dark."""
    net = Net()
    x = net.input(net.normal(1, 1, 4, 4, 4), name="input")
    w = 0.02 * np.random.default_rng(0).standard_normal((len(bias), 1, 3, 3, 3)).astype(np.float32)
    w[-2:, 0, 1, 1, 1] += [1, -1][: len(bias)]
    scores = net.Conv(x, w, np.float32(bias), pads=[1] * 6)
    if ending:
        scores = net.Softmax(scores, axis=1) if ending == "softmax" else net.Sigmoid(scores)
    return net.model(scores, *[net.Relu(scores)] * (outputs - 1))


def lopsided_network():
    """It finds what is bright next to it, so each flip finds it in another voxel."""
    net = Net()
    x = net.input(net.normal(1, 1, 4, 4, 4), name="input")
    w = np.zeros((2, 1, 3, 3, 3), np.float32)
    w[1, 0, 0, 0, 0] = 1
    return net.model(net.Conv(x, w, np.float32([8, 0]), pads=[1] * 6))


def short_sighted_network():
    """In every flip it finds what is bright, but only on its window's faces."""
    net = Net()
    x = net.input(net.normal(1, 1, 4, 4, 4), name="input")
    ones = net.Add(net.Mul(x, np.float32([0])), np.float32([1]))
    w = np.zeros((2, 1, 3, 3, 3), np.float32)
    w[1] = -1 / 9
    on_face = net.Conv(ones, w, np.float32([0, 3]), pads=[1] * 6)
    return net.model(net.Add(net.Mul(on_face, x), np.float32([8, 0]).reshape(2, 1, 1, 1)))


def scan():
    values = np.random.default_rng(1).uniform(-1, 1, SHAPE).astype(np.float32)
    values[BRIGHT] = 20
    values[DARK] = -20
    return values


def windows_near(*boxes):
    """By index, those within the margin of two voxels."""
    found = set()
    for box in boxes:
        near = [
            [
                s
                for s in range(0, size - SIDE + 1, 8)
                if s < part.stop + 2 and part.start - 2 < s + SIDE
            ]
            for part, size in zip(box, SHAPE)
        ]
        found.update(itertools.product(*near))
    return found


def assert_saved(passes, saved, *boxes, per_window=8, second_looks=0):
    """Each of the first look's windows costs at most one pass more."""
    assert passes == WINDOWS * per_window
    assert 0 < passes - saved - len(windows_near(*boxes)) * per_window <= LOOKS + 8 * second_looks


def streamed(client, name, x, **parameters):
    seen = []
    with client.stream(name, x[None, None], progress=seen.append, **parameters) as stream:
        result = np.empty(stream.outputs[0].shape, stream.outputs[0].dtype)
        for chunk in stream:
            result[chunk.index] = chunk.data
    done = [each.windows_done for each in seen]
    assert done == sorted(done) and done[-1] == stream.passes
    return result[0], stream.passes, stream.passes_saved


@pytest.fixture(scope="module")
def served(start_module_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in {
        "logits": network(),
        "softmax": network(ending="softmax"),
        "sigmoid": network((-8, -8), "sigmoid"),
        "masks": network((-8, -8)),
        "mask": network((-8,)),
        "two": network(outputs=2),
        "lopsided": lopsided_network(),
        "short_sighted": short_sighted_network(),
    }.items():
        onnx.save(model, folder / f"{name}.onnx")
    pipelines = Pipelines(start_module_server, folder, "--threads", 1, *http_calls.HTTP)
    steps = [windows([SIDE] * 3, **NNUNET), step("argmax")]
    labels = {0: "background", 1: "bright", 2: "dark"}
    pipelines.load(steps, networks={"net.onnx": network()}, name="pipeline", labels=labels)
    return pipelines


@pytest.mark.parametrize("model", ["logits", "softmax", "sigmoid", "mask"])
def test_voxels_whose_windows_ran_have_their_usual_scores(served, model):
    usual, passes, saved = streamed(served.client, model, scan(), **PARAMETERS)
    assert (passes, saved) == (8 * WINDOWS, 0)
    got, passes, saved = streamed(served.client, model, scan(), skip_background=True, **PARAMETERS)
    boxes = [BRIGHT] if model == "mask" else [BRIGHT, DARK]
    assert_saved(passes, saved, *boxes)

    skipped = np.zeros(SHAPE, bool)
    every = itertools.product(*(range(0, size - SIDE + 1, 8) for size in SHAPE))
    for start in set(every) - windows_near(*boxes):
        skipped[tuple(slice(s, s + SIDE) for s in start)] = True
    np.testing.assert_array_equal(got[:, ~skipped], usual[:, ~skipped])
    background = {"logits": [20, -20, -20], "softmax": [1, 0, 0], "sigmoid": [0, 0], "mask": [-20]}
    assert np.equal(got[:, skipped].T, background[model]).all()


def test_nothing_is_skipped_where_the_scores_may_be_masks(served):
    usual, _, _ = streamed(served.client, "masks", scan(), **PARAMETERS)
    got, _, saved = streamed(served.client, "masks", scan(), skip_background=True, **PARAMETERS)
    np.testing.assert_array_equal(got, usual)
    assert saved == 0


@pytest.mark.parametrize(
    "model, z, is_kept",
    [
        ("logits", 21, True),
        ("logits", 15, True),
        ("lopsided", 21, False),
        ("short_sighted", 15, False),
    ],
)
def test_a_doubtful_find_counts_only_if_the_window_around_it_agrees(served, model, z, is_kept):
    x, spot = np.zeros(SHAPE, np.float32), np.s_[z : z + 1, 23:24, 23:24]
    x[spot] = 10
    usual, _, _ = streamed(served.client, model, x, argmax=True, **PARAMETERS)
    got, passes, saved = streamed(
        served.client, model, x, argmax=True, skip_background=True, **PARAMETERS
    )
    np.testing.assert_array_equal(got, usual)
    assert got.sum() == is_kept
    if is_kept:
        assert_saved(passes, saved, spot, second_looks=1)
    else:
        assert passes - saved == LOOKS + 8


@pytest.mark.parametrize("brightness, most", [(20, 0.02), (10, 0.05)], ids=["sure", "doubtful"])
def test_a_scan_with_something_everywhere_costs_few_passes_more(served, brightness, most):
    x = scan()
    x[3::12, 3::12, 3::12] = brightness
    usual, _, _ = streamed(served.client, "pipeline", x)
    got, passes, saved = streamed(served.client, "pipeline", x, skip_background=True)
    np.testing.assert_array_equal(got, usual)
    assert -most * passes < saved <= 0


def test_without_flips_or_overlap_every_window_runs_once(served):
    _, passes, saved = streamed(served.client, "logits", scan(), window=SIDE, skip_background=True)
    assert passes > 0 and saved == 0


@pytest.mark.parametrize(
    "bias, after",
    [
        ((8, 0, 0), [step("argmax"), step("largest_components")]),
        ((8, 0, 0), [step("softmax"), step("regions", labels=[1, 2], channels=[1, 2])]),
        ((-8, -8), [step("regions", labels=[1, 2], above=0)]),
        (
            (-8, -8),
            [step("sigmoid"), step("regions", labels=[2, 1]), step("relabel", table=[0, 2, 1])],
        ),
    ],
)
def test_pipelines_look_only_for_their_classes(served, bias, after):
    files = ["net.onnx", "net.onnx"]
    steps = [step("crop"), windows([SIDE] * 3, files, **NNUNET), *after, step("restore")]
    served.load(steps, networks={"net.onnx": network(bias)})
    usual, _, _ = streamed(served.client, "p", scan())
    assert (usual[0][BRIGHT] == 1).all() and (usual[0][DARK] == 2).all()
    for classes, boxes in [([1, 2], [BRIGHT, DARK]), ([1], [BRIGHT]), ([2], [DARK])]:
        got, *passes = streamed(served.client, "p", scan(), skip_background=True, classes=classes)
        np.testing.assert_array_equal(got, usual * np.isin(usual, classes))
        assert_saved(*passes, *boxes, per_window=16)


def test_a_step_that_feeds_another_network_runs_all_its_windows(served):
    first, second = windows([SIDE] * 3, ["first.onnx"], **NNUNET), windows([SIDE] * 3, **NNUNET)
    networks = {"first.onnx": network((0,)), "net.onnx": network()}
    served.load([first, second, step("argmax")], networks=networks)
    usual, _, _ = streamed(served.client, "p", scan())
    got, passes, saved = streamed(served.client, "p", scan(), skip_background=True)
    np.testing.assert_array_equal(got, usual)
    assert_saved(passes // 2, saved, BRIGHT, DARK)


@pytest.mark.parametrize(
    "model, parameters, message",
    [
        ("logits", {}, "skip_background is .* given with the parameter window"),
        ("two", PARAMETERS, "skip_background needs a network with one output"),
        ("logits", {**PARAMETERS, "skip_background": "maybe"}, "skip_background is 'maybe'"),
        ("transpose", {}, "skip_background"),
    ],
)
def test_refusals(served, model, parameters, message):
    with pytest.raises(cuboid.InvalidArgument, match=message):
        served.client.run(model, scan()[None, None], **{"skip_background": True, **parameters})


@pytest.mark.parametrize(
    "model, parameters", [("logits", {**PARAMETERS, "argmax": True}), ("pipeline", {})]
)
def test_every_api_says_what_it_saved(served, bin_dir, tmp_path, model, parameters):
    x = scan()[None, None]
    usual = served.client.run(model, x, **parameters)
    parameters = {**parameters, "skip_background": True}

    tensor = triton.InferInput("input", x.shape, "FP32").set_data_from_numpy(x)
    with triton.InferenceServerClient(served.server.address) as client:
        result = client.infer(model, [tensor], parameters=parameters)
    np.testing.assert_array_equal(result.as_numpy(result.get_response().outputs[0].name), usual)
    said = result.get_response().parameters
    passes, saved = said["passes"].int64_param, said["passes_saved"].int64_param
    assert_saved(passes, saved, BRIGHT, DARK)

    body, fields = http_calls.binary_body({"input": x}, **parameters)
    reply = json.loads(http_calls.post(served.server, body, fields, model).data)
    assert reply["outputs"][0]["data"] == usual.ravel().tolist()
    assert (reply["parameters"]["passes"], reply["parameters"]["passes_saved"]) == (passes, saved)

    command = CommandLine(bin_dir, tmp_path, served.server.address)
    words = [word for key, value in parameters.items() for word in ("-p", f"{key}={value}")]
    source = command.save("x.nii", x[0, 0], np.eye(4))
    printed = command("run", model, source, *words, "-o", "labels.nii")
    np.testing.assert_array_equal(predicting.load_labels(tmp_path / "labels.nii"), usual[0, 0])
    assert f"skip_background ran {passes - saved} of {passes} passes" in printed


@pytest.mark.usefixtures("cache")
def test_predict(served, tmp_path):
    model, x = served.folder / "pipeline", scan()
    usual = served.client.run("pipeline", x[None, None])[0, 0]
    source = predicting.save_nifti(tmp_path / "x.nii", x, np.eye(4))
    flags = ["--skip_background", "--roi_subset", "dark", "--verbose"]
    said = predicting.predict("-m", model, "-i", source, "-o", tmp_path / "labels.nii", *flags)
    got = predicting.load_labels(tmp_path / "labels.nii")
    np.testing.assert_array_equal(got, usual * (usual == 2))
    run, passes = map(int, re.search(r"ran (\d+) of (\d+) passes", said).groups())
    assert_saved(passes, passes - run, DARK)

    # Only the second network finds anything, so the first look misses it.
    networks = {"blind.onnx": network((12, -10, -10)), "net.onnx": network((8, 4, 4))}
    steps = [windows([SIDE] * 3, list(networks), **NNUNET), step("argmax")]
    x[BRIGHT] = x[DARK] = 0
    x[30, 30, 30] = 15
    served.load(steps, networks=networks)
    source = predicting.save_nifti(tmp_path / "x.nii", x, np.eye(4))
    for given in (source, nibabel.load(source)):
        for skips in (False, True):
            labels = cuboid.predict(served.folder / "p", given, skip_background=skips)
            assert labels.get_fdata().sum() == (not skips)
