"""A pipeline's resamplers on random shapes and spacings, against SciPy and MONAI.

A result can only be seen on the scan's own grid, so each test goes there and back.
"""

from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage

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

ORDERS = {"nearest": 0, "linear": 1, "cubic": 3}
CPU_FLAGS = Path("/proc/cpuinfo").read_text().split()
ISA_FLAGS = {"sse4": "sse4_2", "avx2": "avx2", "avx512": "avx512vl", "neon": "asimd"}
ISAS = ["portable", *(isa for isa, flag in ISA_FLAGS.items() if flag in CPU_FLAGS)]


@pytest.fixture(scope="module")
def pipelines(start_module_server, tmp_path_factory):
    return Pipelines(start_module_server, tmp_path_factory.mktemp("models"), "--threads", 2)


@pytest.fixture(scope="module", params=ISAS)
def on_each_isa(request, start_module_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return Pipelines(start_module_server, folder, "--threads", 1, "--isa", request.param)


def zoom(x, shape, order, align="edges"):
    factors = np.divide(shape, x.shape)
    x = x.astype(np.float64)
    return scipy.ndimage.zoom(x, factors, order=order, mode="nearest", grid_mode=align == "edges")


def thick_axis(old, new):
    for spacing in np.array(old), np.array(new):
        if spacing.max() / spacing.min() > 3:
            axes = np.flatnonzero(spacing == spacing.max())
            return axes[0] if len(axes) == 1 else None
    return None


def by_slices(resize, x, shape, axis, across):
    if axis is None:
        return resize(x, shape)
    slices = [resize(each, np.delete(shape, axis)) for each in np.moveaxis(x, axis, 0)]
    return across(np.stack(slices, axis), shape)


def clipped_spline(x, shape):
    return zoom(x, shape, 3).clip(x.min(), x.max())


def nearest(x, shape):
    return zoom(x, shape, 0)


def linear(x, shape):
    return zoom(x, shape, 1)


def heaviest_label(labels, shape):
    weights = np.stack([linear(labels == label, shape) for label in range(int(labels.max()) + 1)])
    closest = nearest(labels, shape).astype(int)
    ties = np.take_along_axis(weights, closest[None], 0)[0] == weights.max(0)
    return np.where(ties, closest, weights.argmax(0))


def geometry(random, thick=False, largest=40):
    """A shape, its spacing, a new spacing and the shape that has."""
    shape = random.integers(2, largest, 3)
    choices = [0.5, 0.75, 0.8, 0.9765625, 1, 1.25, 1.5]
    old, new = (random.choice(choices, 3) for _ in range(2))
    old = old.astype(np.float32).astype(np.float64)
    if thick:
        for spacing in [[old], [new], [old, new]][random.integers(3)]:
            spacing[random.integers(3)] = random.choice([5, 6])
    return shape, old, new, np.maximum(np.round(old / new * shape), 1).astype(int)


@pytest.mark.parametrize("align", ["edges", "centers"])
@pytest.mark.parametrize("interpolation", ORDERS)
def test_values_match_scipy(on_each_isa, interpolation, align):
    random = np.random.default_rng(1)
    for channels, largest in (1, 4), (1, 30), (3, 30), (9, 16), (1, 90):
        shape, old, new, middle = geometry(random, largest=largest)
        x = ct(random, (channels, *shape))
        x = x if channels == 1 else x.astype(np.float32)
        steps = [
            step("resample", spacing=list(new), align=align, interpolation=interpolation),
            step("restore", interpolation=interpolation),
        ]
        order = ORDERS[interpolation]
        expected = [zoom(zoom(each, middle, order, align), shape, order, align) for each in x]
        actual = on_each_isa.values(steps, x, random_affine(random, old, 15))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("seed", range(16))
def test_splines_are_clipped_and_thick_slices_stay_apart(pipelines, seed):
    random = np.random.default_rng(seed)
    shape, old, new, middle = geometry(random, thick=seed % 4 > 0)
    x = ct(random, (1 + seed % 2, *shape))
    across = linear if seed % 3 == 0 else nearest
    keys = {"thick_ratio": 3, "thick_interpolation": across.__name__}
    steps = [
        step("normalize", method="zscore", clip=[-900, 200], mean=100, deviation=2),
        step("resample", spacing=list(new), align="edges", interpolation="cubic", clip=True) | keys,
        step("restore", **keys),
    ]
    expected = (x.clip(-900, 200) - 100) / 2
    if (middle != shape).any():
        there, back = thick_axis(old, new), thick_axis(new, old)
        expected = [by_slices(clipped_spline, each, middle, there, across) for each in expected]
        expected = [by_slices(linear, each, shape, back, across) for each in expected]
    actual = pipelines.values(steps, x, random_affine(random, old), axes=["ijk", "kji"][seed // 8])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.005)


@pytest.mark.parametrize("seed", range(12))
def test_truncation_after_zoom_has_scipys_every_bit(pipelines, seed):
    random = np.random.default_rng(seed)
    shape, old, new, middle = geometry(random)
    x = ct(random, (1, *shape))
    steps = [
        step("resample", spacing=list(new), align="centers"),
        step("truncate", if_resampled=True),
        step("restore", interpolation="nearest"),
    ]
    expected = zoom(np.trunc(zoom(x[0], middle, 1, "centers")), shape, 0, "centers")
    np.testing.assert_array_equal(
        pipelines.values(steps, x, random_affine(random, old))[0], expected
    )


@pytest.mark.parametrize("if_resampled", [False, True])
def test_truncation_at_an_unchanged_spacing(pipelines, if_resampled):
    x = 10 * blobs(np.random.default_rng(0), (1, 5, 6, 7))
    steps = [
        step("resample", spacing=[1, 1, None], align="centers"),
        step("truncate", if_resampled=if_resampled),
        step("restore"),
    ]
    actual = pipelines.values(steps, x, np.diag([1, 1, 3, 1]))
    np.testing.assert_array_equal(actual, x if if_resampled else np.trunc(x))


@pytest.mark.parametrize("seed", range(8))
def test_labels_take_the_heaviest_neighbor(pipelines, seed):
    random = np.random.default_rng(seed)
    shape, old, new, middle = geometry(random, thick=seed % 2)
    x = blobs(random, (4, *shape), 1)
    steps = [
        step("argmax"),
        step("resample", spacing=list(new), align="edges", interpolation="linear", thick_ratio=3),
        step("restore"),
    ]
    there = by_slices(heaviest_label, x.argmax(0), middle, thick_axis(old, new), nearest)
    actual = pipelines.labels(steps, x, random_affine(random, old))
    np.testing.assert_array_equal(actual, nearest(there, shape))


@pytest.mark.parametrize("classes", [2, 5, 8, 25, 118, 300])
def test_argmax_of_resampled_scores(on_each_isa, classes):
    random = np.random.default_rng(classes)
    shape, old, new, middle = geometry(
        random, thick=classes == 8, largest=24 if classes < 99 else 12
    )
    x = blobs(random, (3, *shape))
    weights, bias = random.standard_normal((classes, 3)), random.standard_normal(classes)
    # The turn between resampling and the network must be undone after it.
    steps = [
        step("resample", spacing=list(new), align="edges", interpolation="nearest"),
        step("orient", to="LPS"),
        windows([8, 8, 8]),
        step("restore", thick_ratio=3),
        step("argmax"),
    ]
    back = [
        by_slices(linear, nearest(each, middle), shape, thick_axis(new, old), nearest) for each in x
    ]
    scores = np.einsum("kc,c...->k...", weights, back) + bias[:, None, None, None]
    networks = {"net.onnx": voxelwise_network(weights, bias)}
    labels = on_each_isa.labels(steps, x, random_affine(random, old), networks)
    assert labels.dtype == (np.uint8 if classes <= 256 else np.uint16)
    assert_best(labels, scores)


@pytest.mark.parametrize("classes", [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 33])
def test_argmax_takes_the_first_largest_or_the_first_nan(on_each_isa, classes):
    random = np.random.default_rng(classes)
    x = random.integers(-4, 0, (classes, 3, 5, 67)).astype(np.float32)
    np.testing.assert_array_equal(on_each_isa.labels([step("argmax")], x), x.argmax(0))
    # A scan must be finite, but this overflows, and infinity times 0 is NaN.
    x[random.random(x.shape) < 0.02 / classes] = 3e38
    rules = [{"method": "range", "from": [0, 0.5], "to": [0, c % 2]} for c in range(classes)]
    steps = [step("normalize", channels=rules), step("argmax")]
    with np.errstate(all="ignore"):
        scores = x * np.float32(2) * (np.arange(classes) % 2)[:, None, None, None]
    np.testing.assert_array_equal(on_each_isa.labels(steps, x), scores.argmax(0))


def test_regions_of_resampled_scores(on_each_isa):
    random = np.random.default_rng(0)
    x = blobs(random, (3, 30, 41, 150))
    steps = [
        step("resample", spacing=[2, 1.5, 1.5], align="edges"),
        step("restore"),
        step("sigmoid"),
        step("regions", labels=[2, 1, 2], channels=[1, 0, 2], above=0.6),
    ]
    scores = np.stack([linear(linear(each, (15, 27, 100)), x.shape[1:]) for each in x])
    margins = 1 / (1 + np.exp(-scores)) - 0.6
    expected = np.select([margins[2] > 0, margins[0] > 0, margins[1] > 0], [2, 1, 2])
    clear = abs(margins).min(0) > 1e-5
    np.testing.assert_array_equal(on_each_isa.labels(steps, x, np.eye(4))[clear], expected[clear])


@pytest.mark.parametrize("interpolation", ["linear", "nearest"])
@pytest.mark.parametrize("kind", ["straight", "halves", "oblique", "sheared", "diagonal"])
def test_spacing_matches_monai(pipelines, kind, interpolation):
    # MONAI decorates two classes with this, which recent versions of PyTorch lack.
    vars(pytest.importorskip("torch").jit).setdefault("interface", lambda cls: cls)
    monai = pytest.importorskip("monai")
    random = np.random.default_rng(2)
    for _ in range(6):
        shape, old, new, _ = geometry(random)
        shape += shape % 2
        if kind != "halves":
            old = random.uniform(0.5, 2, 3)
        affine = random_affine(random, old, 20 if kind in ("oblique", "diagonal") else 0)
        if kind == "sheared":
            affine[:3, 2] += random.uniform(-0.4, 0.4) * affine[:3, 1]
        x = ct(random, (2, *shape)).astype(np.float32)
        mode = {"linear": "bilinear"}.get(interpolation, interpolation)
        spacing = monai.transforms.Spacing(new, diagonal=kind == "diagonal", mode=mode)
        expected = spacing.inverse(spacing(monai.data.MetaTensor(x, affine=affine))).numpy()
        keys = {"interpolation": interpolation}
        steps = [
            step(
                "resample", spacing=list(new), align="origin", diagonal=kind == "diagonal", **keys
            ),
            step("restore", **keys),
        ]
        actual, labels = pipelines.values(steps, x, affine), pipelines.run(x, affine)[0]
        if interpolation == "nearest" and kind not in ("straight", "halves"):
            # A centred grid can put the middle slices midway between two, and LAPACK's last bit
            # then decides.
            clear = np.ix_(*(np.arange(size) != size // 2 for size in shape))
            actual, labels, expected = actual[(..., *clear)], labels[clear], expected[(..., *clear)]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=0.3)
        assert_best(labels, expected, 3e-4)
