"""`cuboid run` reads and writes what NumPy and nibabel do, and refuses damaged files cleanly."""

import gzip
import struct

import nibabel
import numpy as np
import pytest

from command_line import CommandLine

TYPES = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
AFFINE = np.array([[0, -2.0, 0, 10], [1.5, 0, 0, -20], [0, 0, -3, 30], [0, 0, 0, 1]])
SAME = ("-p", "perm=0,1,2")


@pytest.fixture
def cli(bin_dir, tmp_path, server):
    return CommandLine(bin_dir, tmp_path, server.address)


def sample(dtype, shape=(3, 4, 5)):
    values = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 100, shape)
    return values.astype(dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_npy_in_every_byte_order_axis_order_and_version(cli, dtype):
    x = sample(dtype)
    for byte_order, order, version in [("<", "C", 1), (">", "F", 2), (">", "C", 3), ("<", "F", 1)]:
        stored = x.astype(x.dtype.newbyteorder(byte_order), order=order)
        with (cli.folder / "x.NPY").open("wb") as file:
            np.lib.format.write_array(file, stored, version=(version, 0))
        np.testing.assert_array_equal(cli.run("transpose", "x.NPY"), x.T, strict=True)


@pytest.mark.parametrize("shape", [(7,), (0, 3), (2, 1, 2, 1, 2, 1, 2, 3), (70, 130, 90)])
def test_npy_shapes(cli, shape):
    x = np.asfortranarray(sample("f4", shape))
    np.testing.assert_array_equal(cli.run("transpose", cli.save("x.npy", x)), x.T, strict=True)


@pytest.mark.parametrize("dtype", [t for t in TYPES if t not in ("?", "f2")])
def test_nifti_in_every_version_byte_order_and_compression(cli, dtype):
    x = sample(dtype)
    one, two = nibabel.Nifti1Image, nibabel.Nifti2Image
    for kind, endian, name in [(one, "<", "x.nii"), (one, ">", "x.nii.gz"), (two, ">", "x.nii")]:
        image = kind(x, AFFINE, kind.header_class(endianness=endian), dtype=x.dtype)
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"a note"))
        image.to_filename(cli.folder / name)
        result = cli.run("transpose", name, *SAME, to="out" + name[1:])
        assert type(result) is kind
        np.testing.assert_array_equal(np.asarray(result.dataobj), x, strict=True)
        np.testing.assert_array_equal(result.affine, AFFINE)


@pytest.mark.parametrize(("slope", "scaled"), [(0.5, True), (0, False), (np.nan, False)])
def test_nifti_scaling(cli, slope, scaled):
    x = sample("i2")
    path = cli.folder / cli.save("x.nii", x, AFFINE)
    data = bytearray(path.read_bytes())
    struct.pack_into("<2f", data, 112, slope, -1024)
    path.write_bytes(data)
    expected = (x * 0.5 - 1024).astype("f4") if scaled else x
    np.testing.assert_array_equal(cli.run("transpose", "x.nii", *SAME), expected, strict=True)


def test_nifti_keeps_nan_and_ignores_a_neighbour(cli):
    x = sample("f4")
    x[0, 1, 2:5] = np.nan, np.inf, -np.inf
    cli.save("x.nii", np.zeros_like(x), AFFINE)
    result = cli.run("transpose", cli.save("x.nii.gz", x, AFFINE), *SAME, to="y.nii.gz")
    np.testing.assert_array_equal(result.get_fdata(), x)


def test_nifti_widens_what_it_cannot_hold(cli):
    x = sample("f2", (40000, 1, 2))
    result = cli.run("transpose", cli.save("x.npy", x), *SAME, to="y.nii")
    assert isinstance(result, nibabel.Nifti2Image)
    np.testing.assert_array_equal(np.asarray(result.dataobj), x.astype("f4"), strict=True)


def test_axes_kji_reverses_nifti_on_both_sides(cli):
    x = sample("u1")
    cli.save("x.nii", x, AFFINE)
    np.testing.assert_array_equal(cli.run("transpose", "x.nii", *SAME, "--axes", "KJI"), x.T)
    result = cli.run("max_pool3d", "x.nii", "-p", "window=5,1,1", "--axes", "kji", to="y.nii")
    np.testing.assert_array_equal(result.get_fdata(), x.max(axis=2, keepdims=True))
    np.testing.assert_allclose(result.affine @ [1, 2, 0, 1], AFFINE @ [1, 2, 2, 1])


@pytest.mark.parametrize("name", ["x.npy", "x.nii", "x.nii.gz"])
def test_truncated_files(cli, name):
    path = cli.folder / cli.save(name, sample("f4", (9, 9, 9)), AFFINE)
    data = path.read_bytes()
    cli.save("kept.npy", np.ones(3))
    for size in (3, 40, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        assert f"{name}: it is truncated" in cli.error("run", "transpose", name, "-o", "kept.npy")


def test_unusable_files(cli):
    def error(name, data=None):
        if data is not None:
            (cli.folder / name).write_bytes(data)
        return cli.error("run", "transpose", name, "-o", "y.npy")

    packed = gzip.compress((cli.folder / cli.save("x.nii", sample("u1"), AFFINE)).read_bytes())
    assert "damaged" in error("crc.nii.gz", packed[:-8] + b"\0\0\0\0" + packed[-4:])
    assert "is empty" in error("empty.npy", b"")
    assert "not a NIfTI" in error("text.nii", b"text" * 200)
    assert ".npz" in error("zip.npy", b"PK\3\4" * 9)
    assert "No such file" in error("absent.npy")
    assert ".npy, .nii or .nii.gz" in error("x.dcm", b"x")
    assert "'<c8' is not supported" in error(cli.save("c.npy", np.zeros(2, "c8")))
    assert "COMPLEX64" in error(cli.save("c.nii", np.zeros((2, 2, 2), "c8"), AFFINE))
    assert "records" in error(cli.save("r.npy", np.zeros(2, [("a", "f4")])))
    assert "more than 8 axes" in error(cli.save("deep.npy", np.zeros((1,) * 9)))


@pytest.mark.parametrize("name", ["y.npy", "y.nii.gz"])
def test_a_full_disk_leaves_no_output(cli, name):
    cli.save("x.npy", sample("f4", (30, 30, 30)))
    limit = ["prlimit", "--fsize=4096"]
    assert "too large" in cli.error("run", "transpose", "x.npy", "-o", name, under=limit)


def test_output_may_replace_its_input_through_a_link(cli):
    x = sample("f4", (80, 70, 60))
    (cli.folder / cli.save("x.npy", x)).chmod(0o600)
    (cli.folder / "link.npy").symlink_to("x.npy")
    cli.run("transpose", "x.npy", to="link.npy")
    np.testing.assert_array_equal(np.load(cli.folder / "x.npy"), x.T)
    assert (cli.folder / "x.npy").stat().st_mode & 0o777 == 0o600
