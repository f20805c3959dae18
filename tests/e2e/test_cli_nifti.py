"""NIfTI files in the less usual forms that programs save them in."""

import gzip
import struct
import time

import nibabel
import numpy as np
import psutil
import pytest

from command_line import CommandLine

AFFINE = np.array([[0, -2.0, 0, 10], [1.5, 0, 0, -20], [0, 0, -3, 30], [0, 0, 0, 1]])
SAME = ("-p", "perm=0,1,2")


@pytest.fixture
def cli(bin_dir, tmp_path, server):
    return CommandLine(bin_dir, tmp_path, server.address)


def scan(*shape):
    return np.random.default_rng(shape).integers(-1024, 3000, shape).astype("i2")


@pytest.mark.parametrize("shape", [(4, 6, 8), (4, 6, 8, 2)])
@pytest.mark.parametrize("rank", [6, 7])
@pytest.mark.parametrize("axes", ["ijk", "kji"])
def test_trailing_axes_of_length_one_change_nothing(cli, shape, rank, axes):
    x = scan(*shape)
    cli.save("clean.nii", x, AFFINE)
    cli.save("padded.nii", x.reshape(shape + (1,) * (rank - len(shape))), AFFINE)
    cli.save("k.npy", scan(3, 1, 3))
    for model, *words in [("conv3d", "--input", "filter=k.npy"), ("max_pool3d", "-p", "window=2")]:
        words += ["--axes", axes]
        clean = cli.run(model, "clean.nii", *words, to="a.nii")
        padded = cli.run(model, "padded.nii", *words, to="b.nii")
        np.testing.assert_array_equal(padded.get_fdata(), clean.get_fdata(), strict=True)
        np.testing.assert_array_equal(padded.affine, clean.affine)


def test_a_sixth_axis_with_data_is_refused(cli):
    cli.save("x.nii", scan(4, 4, 4, 1, 1, 2), AFFINE)
    cli.save("k.npy", scan(1, 1, 1))
    error = cli.error("run", "conv3d", "x.nii", "--input", "filter=k.npy", "-o", "y.nii")
    assert "[4,4,4,1,1,2] has more axes" in error


@pytest.mark.parametrize(("kind", "offset"), [(nibabel.Nifti1Image, 72), (nibabel.Nifti2Image, 14)])
def test_bitpix_must_agree_with_the_datatype(cli, kind, offset):
    x = scan(3, 4, 5)
    data = bytearray(kind(x, AFFINE).to_bytes())
    struct.pack_into("<h", data, offset, 32)
    (cli.folder / "x.nii").write_bytes(data)
    assert "INT16 but bitpix is 32" in cli.error("run", "transpose", "x.nii", "-o", "y.npy")
    struct.pack_into("<h", data, offset, 0)  # Left unset, it contradicts nothing.
    (cli.folder / "x.nii").write_bytes(data)
    np.testing.assert_array_equal(cli.run("transpose", "x.nii", *SAME), x)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Pair, nibabel.Nifti2Pair])
@pytest.mark.parametrize(
    "names",
    [("x.hdr", "x.img"), ("x.HDR", "x.IMG"), ("x.hdr.gz", "x.img.gz"), ("x.hdr", "x.img.gz")],
)
def test_a_pair_is_read_by_either_name(cli, kind, names):
    x = scan(3, 4, 5)
    kind(x, AFFINE, kind.header_class(endianness=">"), dtype="i2").to_filename(cli.folder / "p.img")
    for saved, name in zip(("p.hdr", "p.img"), names):
        data = (cli.folder / saved).read_bytes()
        (cli.folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    for name in names:
        result = cli.run("transpose", name, *SAME, to="y.nii")
        np.testing.assert_array_equal(np.asarray(result.dataobj), x, strict=True)
        np.testing.assert_array_equal(result.affine, AFFINE)


def test_an_analyze_pair_keeps_its_voxel_sizes_and_scaling_but_has_no_orientation(cli):
    image = nibabel.Spm99AnalyzeImage(scan(3, 4, 5) / 7, np.diag([1.5, 2, 3, 1]))
    image.header["origin"][:3] = 300, 300, 300  # NIfTI has its orientation codes in these bytes.
    image.set_data_dtype("i2")
    image.to_filename(cli.folder / "x.img")
    result = cli.run("transpose", "x.img", *SAME, to="y.nii")
    expected = nibabel.load(cli.folder / "x.img").get_fdata()
    np.testing.assert_allclose(result.get_fdata(), expected, rtol=1e-6)
    assert result.header.get_zooms() == (1.5, 2, 3)
    assert result.header["qform_code"] == result.header["sform_code"] == 0


def test_a_broken_pair_names_the_file_at_fault(cli):
    nibabel.Nifti1Pair(scan(3, 4, 5), AFFINE).to_filename(cli.folder / "x.img")
    assert "not written" in cli.error("run", "transpose", "x.hdr", "-o", "y.img", statuses=[2])
    (cli.folder / "x.nii").write_bytes((cli.folder / "x.hdr").read_bytes() + bytes(200))
    assert ".hdr/.img pair" in cli.error("run", "transpose", "x.nii", "-o", "y.npy")
    (cli.folder / "x.img").write_bytes(bytes(119))
    assert "x.img: it is truncated" in cli.error("run", "transpose", "x.hdr", "-o", "y.npy")
    (cli.folder / "x.img").unlink()
    assert "x.img: No such file" in cli.error("run", "transpose", "x.hdr", "-o", "y.npy")


def test_gzip_of_several_members_and_megabytes(cli):
    x = scan(130, 120, 110)
    data = nibabel.Nifti1Image(x, AFFINE).to_bytes()
    cuts = [0, 100, 100, 2**20, 2**20 + 1, len(data)]
    members = [gzip.compress(data[a:b], level) for level, a, b in zip(range(9), cuts, cuts[1:])]
    forms = [b"".join(members), gzip.compress(data, 1) + bytes(512), data]
    for contents in forms:
        (cli.folder / "x.nii.gz").write_bytes(contents)
        result = cli.run("transpose", "x.nii.gz", *SAME, to="y.nii.gz")
        np.testing.assert_array_equal(np.asarray(result.dataobj), x, strict=True)
    assert sorted(cli.files()) == ["x.nii.gz", "y.nii.gz"]


def test_a_gzipped_result_is_not_held_in_memory(cli):
    x = np.zeros((512, 512, 160), "u1", order="F")
    x[-1, -1, -1] = 9
    words = [cli.save("x.nii.gz", x, AFFINE), "-p", "window=1", "--axes", "kji", "-o", "y.nii.gz"]
    process = cli.start("run", "max_pool3d", *words)
    peak = 0
    while process.poll() is None:
        peak = max(peak, psutil.Process(process.pid).memory_info().rss)
        time.sleep(0.005)
    assert process.communicate()[1] == ""
    assert nibabel.load(cli.folder / "y.nii.gz").dataobj[-1, -1, -1] == 9
    assert peak < 150e6  # The input has 42 MB, and the result 168 MB.
