"""The steps of a pipeline other than resampling, against NumPy, SciPy and nibabel."""

import itertools

import nibabel
import numpy as np
import pytest
import scipy.ndimage
import scipy.special

import cuboid
from onnx_graphs import Net, onnx_runtime
from pipeline_folders import (
    Pipelines,
    assert_best,
    blobs,
    ct,
    random_affine,
    step,
    voxelwise_network,
    windows,
)


@pytest.fixture(scope="module")
def pipelines(start_module_server, tmp_path_factory):
    return Pipelines(start_module_server, tmp_path_factory.mktemp("models"), "--threads", 2)


def network(seed=0, channels=1, classes=3, rank=3):
    """Its scores show how each axis runs, and where the volume ends."""
    net = Net(seed=seed)
    x = net.input(net.normal(1, channels, *[4] * rank), name="x")
    return net.model(net.conv(x, channels, classes, taps=(3,) * rank))


def predict(model, x):
    (scores,) = onnx_runtime(model, {"x": np.ascontiguousarray(x[None], np.float32)}).values()
    return scores[0]


def assert_close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("seed", range(24))
def test_orientation_is_nibabels(pipelines, seed):
    random = np.random.default_rng(seed)
    affine = random_affine(random, random.uniform(0.5, 4, 3), degrees=45 * (seed % 2))
    letters = "".join(random.choice(list(pair)) for pair in random.permutation(["RL", "AP", "SI"]))
    order = random.permutation(3)
    x = ct(random, (1 + seed % 3, *random.integers(1, 70 if seed < 4 else 12, 3)))
    tools = nibabel.orientations
    own, wanted = tools.io_orientation(affine), tools.axcodes2ornt(letters)

    def turn(volume, start, end):
        return np.stack(
            [tools.apply_orientation(c, tools.ornt_transform(start, end)) for c in volume]
        )

    turned = turn(x, own, wanted).transpose(0, *order + 1)
    model = network(channels=len(x))
    expected = turn(predict(model, turned).transpose(0, *np.argsort(order) + 1), wanted, own)
    steps = [
        step("orient", to=letters),
        step("transpose", order=order.tolist()),
        windows(turned.shape[1:]),
        step("restore"),
    ]
    axes = ["ijk", "kji"][seed // 12]
    assert_close(pipelines.values(steps, x, affine, {"net.onnx": model}, axes=axes), expected)
    assert_best(pipelines.run(x, affine, axes=axes)[0], expected)


@pytest.mark.parametrize(
    ("keys", "box"),
    [
        ({}, [(2, 9), (0, 12), (5, 30)]),
        ({"above": 0}, [(3, 9), (4, 12), (5, 20)]),
        ({"above": 0, "channels": [0]}, [(3, 7), (4, 9), (5, 20)]),
        ({"above": 0, "margin": [4, 1, 2]}, [(0, 11), (3, 13), (3, 22)]),
        ({"above": 0, "margin": 4, "pad": True}, [(-1, 13), (0, 16), (1, 24)]),
        ({"above": 0, "multiple_of": 9}, [(2, 11), (4, 13), (4, 22)]),
        ({"multiple_of": [1, 16, 32]}, [(2, 9), (-2, 14), (2, 34)]),
        ({"above": 1000}, [(0, 11), (0, 14), (0, 30)]),
    ],
)
def test_crop(pipelines, keys, box):
    x = np.zeros((2, 11, 14, 30), np.int16)
    x[0, 3:7, 4:9, 5:20] = np.random.default_rng(0).integers(1, 100, (4, 5, 15))
    x[1, 8, 11, 6], x[0, 2, 0, 29] = 7, -5
    inside = (slice(None), *(slice(begin + 5, end + 5) for begin, end in box))
    cropped = np.pad(x, [(0, 0), (5, 5), (5, 5), (5, 5)])[inside]
    model = network(channels=2)
    expected = np.zeros((3, 21, 24, 40))
    expected[1] = 0.5
    expected[inside] = predict(model, (cropped - cropped.mean()) / cropped.std())
    expected = expected[:, 5:-5, 5:-5, 5:-5]
    steps = [
        step("crop", **keys),
        step("normalize", method="zscore", joint=True),
        windows(cropped.shape[1:]),
        step("restore", fill=[0, 0.5]),
    ]
    assert_close(pipelines.values(steps, x, None, {"net.onnx": model}), expected)
    assert_best(pipelines.run(x, axes="kji")[0], expected)


def test_results_from_before_two_crops_are_kept(pipelines):
    x = np.pad(blobs(np.random.default_rng(0), (1, 9, 20, 21)), [(0, 0), (2, 1), (0, 3), (4, 4)])
    steps = [
        step("threshold", at=1, name="high"),
        step("crop", input="input"),
        step("crop", above=0.5),
        step("regions", labels=[2], above=0.5),
        step("restore", name="low"),
        step("merge", inputs=["low", "high"]),
    ]
    np.testing.assert_array_equal(
        pipelines.labels(steps, x), np.select([x >= 1, x > 0.5], [1, 2])[0]
    )


def zscore(x, mask=None):
    mask = np.ones(x.shape, bool) if mask is None else mask
    return np.where(mask, (x - x[mask].mean()) / x[mask].std(), x)


def ranged(x, low, high):
    return (x - low) / (high - low)


def filled(x):
    return scipy.ndimage.binary_fill_holes((x != 0).any(0))


RULES = [
    ({"method": "none"}, lambda c, x: c),
    ({"method": "zscore"}, lambda c, x: zscore(c)),
    ({"method": "zscore", "voxels": "nonzero"}, lambda c, x: zscore(c, c != 0)),
    ({"method": "zscore", "voxels": "filled"}, lambda c, x: zscore(c, filled(x))),
    ({"method": "zscore", "clip": [-500, 90]}, lambda c, x: zscore(c.clip(-500, 90))),
    ({"method": "zscore", "mean": 3}, lambda c, x: (c - 3) / c.std()),
    ({"method": "zscore", "mean": 3, "deviation": 7}, lambda c, x: (c - 3) / 7),
    ({"method": "range"}, lambda c, x: ranged(c, c.min(), c.max())),
    (
        {"method": "range", "from": [-57, 164], "to": [-1, 1], "clamp": True},
        lambda c, x: (2 * ranged(c, -57, 164) - 1).clip(-1, 1),
    ),
    (
        {"method": "range", "percentiles": [50.01, 99.5]},
        lambda c, x: ranged(c, *np.percentile(c, [50.01, 99.5])),
    ),
]


def holey_scan(channels, dtype):
    random = np.random.default_rng(channels)
    x = ct(random, (channels, 21, 35, 50)) * random.uniform(0.9, 1.1, 50)
    x[:, blobs(random, (1, 21, 35, 50), 1)[0] > 1] = 0
    x[0, blobs(random, (1, 21, 35, 50), 1)[0] > 1.5] = 0
    assert (filled(x) != (x != 0).any(0)).any() and not filled(x).all()
    return x.astype(dtype)


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
@pytest.mark.parametrize(("rule", "reference"), RULES)
def test_normalization(pipelines, rule, reference, dtype):
    x = holey_scan(1, dtype)
    exact = x.astype(np.float64)
    assert_close(pipelines.values([step("normalize", **rule)], x)[0], reference(exact[0], exact))


def test_each_channel_has_its_own_rule(pipelines):
    x = holey_scan(len(RULES), np.float64)
    actual = pipelines.values([step("normalize", channels=[rule for rule, _ in RULES])], x)
    for c, (_, reference) in enumerate(RULES):
        assert_close(actual[c], reference(x[c], x))


@pytest.mark.parametrize(("rule", "reference"), [RULES[2], RULES[7], RULES[9]])
def test_channels_are_measured_jointly(pipelines, rule, reference):
    x = holey_scan(3, np.float64)
    assert_close(pipelines.values([step("normalize", joint=True, **rule)], x), reference(x, x))


@pytest.mark.parametrize("label", [1, 256])
def test_labels_widen_the_mask(pipelines, label):
    x = holey_scan(2, np.float64)
    x[1, :2] = 0
    steps = [
        step("mask", name="filled"),
        step("regions", input="input", labels=[label], channels=[1], at=0, name="more"),
        step("merge", inputs=["filled", "more"], name="both"),
        step("normalize", input="input", method="zscore", voxels="filled", mask="both"),
    ]
    mask = filled(x) | (x[1] >= 0)
    assert_close(pipelines.values(steps, x), [zscore(each, mask) for each in x])
    np.testing.assert_array_equal(pipelines.labels(steps[:1], x), filled(x))


def test_small_deviation_around_air_in_many_voxels(pipelines):
    x = np.random.default_rng(0).integers(-1001, -999, (1, 100, 200, 200), np.int16)
    assert_close(pipelines.values([step("normalize", method="zscore")], x), zscore(x), 2e-4)


@pytest.mark.parametrize("rule", [rule for rule, _ in RULES[:4] + RULES[7::2]])
def test_an_all_zero_scan_stays_zero(pipelines, rule):
    steps = [step("crop"), step("normalize", **rule), step("restore")]
    assert not pipelines.values(steps, np.zeros((1, 3, 4, 5), np.float32)).any()


@pytest.mark.parametrize("classes", [1, 2, 3, 8, 25, 118])
def test_softmax_and_sigmoid(pipelines, classes):
    x = 30 * blobs(np.random.default_rng(0), (classes, 5, 9, 37), 0.5)
    assert_close(pipelines.values([step("softmax")], x), scipy.special.softmax(x, 0))
    assert_close(pipelines.values([step("sigmoid")], x), scipy.special.expit(x))


def keep_largest(labels, groups, connectivity, count, keep_ties):
    result = labels.copy()
    structure = scipy.ndimage.generate_binary_structure(3, connectivity)
    for group in groups:
        parts, _ = scipy.ndimage.label(np.isin(labels, group), structure)
        sizes = np.bincount(parts.ravel())[1:]
        kept = np.argsort(sizes, kind="stable")[-count:]
        if keep_ties and len(kept):
            kept = np.flatnonzero(sizes >= sizes[kept[0]])
        result[(parts > 0) & ~np.isin(parts, kept + 1)] = 0
    return result


@pytest.mark.parametrize("seed", range(18))
def test_largest_components(pipelines, seed):
    random = np.random.default_rng(seed)
    x = blobs(random, (6, *random.integers(1, 60 if seed % 2 else 9, 3)), random.choice([0.1, 1]))
    table = np.array([0, 1, 2, 3, 0, 300 if seed % 4 == 0 else 5])
    keys = {"connectivity": 1 + seed % 3, "count": 1 + seed // 9, "keep_ties": seed % 5 < 2}
    choice, groups = [
        ({}, table[[1, 2, 3, 5]]),
        ({"labels": [1, 3]}, [1, 3]),
        ({"labels": [1, 3], "joint": True}, [[1, 3]]),
    ][seed // 3 % 3]
    steps = [
        step("argmax"),
        step("relabel", table=table.tolist()),
        step("largest_components", **keys, **choice),
    ]
    expected = keep_largest(table[x.argmax(0)], groups, **keys)
    np.testing.assert_array_equal(pipelines.labels(steps, x), expected)


def test_one_hot_labels_join_the_scan(pipelines):
    x = blobs(np.random.default_rng(0), (4, 6, 7, 8))
    steps = [
        step("argmax"),
        step("relabel", table=[0, 7, 1]),
        step("one_hot", labels=[1, 7], name="first"),
        step("join", inputs=["input", "first"]),
    ]
    best = x.argmax(0)
    np.testing.assert_array_equal(pipelines.values(steps, x), [*x, best == 2, best == 1])


def test_folds_mirror_and_overlap_are_the_requests_to_choose(pipelines):
    x = blobs(np.random.default_rng(0), (1, 6, 7, 16))
    models = {f"{i}.onnx": network(i) for i in range(3)}

    def expected(folds, flips, starts):
        sums, counts = np.zeros((3, 6, 7, 16)), np.zeros(16)
        for model in (models[f"{fold}.onnx"] for fold in folds):
            for axes in flips:
                for part in (np.s_[..., start : start + 8] for start in starts):
                    sums[part] += np.flip(predict(model, np.flip(x[part], axes)), axes)
                    counts[part] += 1
        return sums / counts

    steps = [windows([6, 7, 8], models, mirror=[0, 2], overlap=0.5)]
    flips = [(), (1,), (3,), (1, 3)]
    assert_close(pipelines.values(steps, x, None, models), expected([0, 1, 2], flips, [0, 4, 8]))
    chosen = pipelines.run(x, output="probabilities", folds="2, 0", mirror=False, overlap=0)
    assert_close(chosen, expected([0, 2], [()], [0, 8]))


def half_sums(x, gains, window, starts):
    """nnU-Net's arithmetic in NumPy's FP16, for folds that multiply a channel by a gain."""
    lines = [np.exp(-(((np.arange(n) - n // 2) / (n / 8)) ** 2) / 2) for n in window]
    weights = np.maximum((10 * np.einsum("i,j,k", *lines)).astype(np.float16), 2.0**-24)
    mean = np.float16(0)
    for gain in gains:
        sums, totals = np.zeros((len(gain), *x.shape[1:]), np.float16), np.zeros_like(x, np.float16)
        for start in itertools.product(*starts):
            part = (slice(None), *(slice(first, first + n) for first, n in zip(start, window)))
            sums[part] += gain[:, None, None, None] * x[part] * weights
            totals[part] += weights
        mean = mean + sums / totals
    return mean / np.float16(len(gains))


@pytest.mark.parametrize("flags", [(), ("--isa", "portable")], ids=["best", "portable"])
@pytest.mark.parametrize(("folds", "classes"), [(1, 19), (3, 3)])
def test_fp16_sums_round_as_numpy_does(start_server, tmp_path, flags, folds, classes):
    pipelines, random = Pipelines(start_server, tmp_path, *flags), np.random.default_rng(0)
    # Deeper than the ring of sums. The classes are so close that rounding decides between them.
    x = blobs(random, (1, 40, 13, 15))
    gains = (3 + random.normal(0, 0.003, (folds, classes))).astype(np.float32)
    models = {
        f"{n}.onnx": voxelwise_network(gain[:, None], 0 * gain) for n, gain in enumerate(gains)
    }
    keys = {"overlap": 0.5, "blend": "gaussian", "rule": "nnunet", "mirror": [1], "sums": "fp16"}
    blend = windows([8, 10, 11], models, **keys)
    got = pipelines.values([blend], x, None, models)
    want = half_sums(x, gains, [8, 10, 11], [range(0, 33, 4), [0, 3], [0, 4]])
    # A weight that lies almost between two FP16 numbers may be rounded to the other.
    assert np.mean(got == want) > 0.995

    # Every voxel is doubled along each axis, so the networks see `x` again.
    steps = [step("resample", spacing=[2] * 3, align="edges"), blend, step("restore")]
    doubled = x.repeat(2, 1).repeat(2, 2).repeat(2, 3)
    got = pipelines.values(steps, doubled, np.eye(4), models)
    want = scipy.ndimage.zoom(want.astype(float), (1, 2, 2, 2), None, 1, "nearest", grid_mode=True)
    want = want.astype(np.float16)
    assert np.mean(got == want) > 0.99
    assert np.mean(pipelines.run(doubled, np.eye(4))[0] == want.argmax(0)) > 0.99

    with pytest.raises(cuboid.CuboidError, match="too large for sums in FP16"):
        pipelines.run(doubled * 3000, np.eye(4))


@pytest.mark.parametrize(("padding", "mode"), [("constant", "constant"), ("replicate", "edge")])
def test_a_2d_network_runs_on_padded_slices(pipelines, padding, mode):
    x = blobs(np.random.default_rng(0), (1, 5, 6, 8))
    model = network(rank=2)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)], mode)
    expected = np.stack([predict(model, padded[:, i]) for i in range(5)], 1)[:, :, 1:-1]
    steps = [windows([8, 8], padding=padding)]
    assert_close(pipelines.values(steps, x, None, {"net.onnx": model}), expected)
