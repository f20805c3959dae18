"""cuboid-predict reads a scan in any format to the same labels, and writes them where it lay.

Other libraries than the command's own write the inputs and read the results where they can.
"""

import gzip
import json
import locale
import shutil

import gdcm
import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
import zarr
from pydicom.uid import CTImageStorage, generate_uid

import cuboid
from predicting import (
    LABELS,
    load_labels,
    oblique_affine,
    predict,
    save_nifti,
    voxels,
    write_pipeline,
)

CT, AFFINE = voxels(), oblique_affine()
UPRIGHT = np.diag([1.5, 1.25, 3, 1])


@pytest.fixture(autouse=True)
def keep_locale():
    """ITK's writers leave the process in the C locale, where later tests could not read UTF-8."""
    before = locale.setlocale(locale.LC_ALL)
    yield
    locale.setlocale(locale.LC_ALL, before)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_pipeline(tmp_path_factory.mktemp("models") / "tissue")


@pytest.fixture(scope="module")
def expected(model, start_module_server):
    """The labels, [i, j, k], for voxels and an affine that went through no file."""
    client = cuboid.Client(start_module_server("--model-dir", model.parent).address)

    def run(values=CT, affine=AFFINE):
        labels = client.run("tissue", values, affine=affine)
        assert len(np.unique(labels)) == len(LABELS)
        return labels

    return run


def assert_same(got, want):
    """A file rounds the affine, which may move a voxel that lies on a threshold."""
    assert got.shape == want.shape and (got == want).mean() >= 0.999


def itk_image(tmp_path):
    return sitk.ReadImage(save_nifti(tmp_path / "original.nii"))


def write_series(folder, values=CT, slopes=None, number=1, affine=AFFINE):
    """Unsigned values with an intercept, under names and instance numbers in no useful order."""
    folder.mkdir(parents=True, exist_ok=True)
    lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    study, series, frame = generate_uid(), generate_uid(), generate_uid()
    files = []
    for k in range(values.shape[2]):
        slope = slopes[k] if slopes else 1
        header = pydicom.Dataset()
        header.SOPClassUID, header.SOPInstanceUID = CTImageStorage, generate_uid()
        header.StudyInstanceUID, header.SeriesInstanceUID = study, series
        header.FrameOfReferenceUID, header.Modality, header.SeriesNumber = frame, "CT", number
        header.InstanceNumber, header.SliceThickness = values.shape[2] - k, 5
        header.ImagePositionPatient = (lps @ [0, 0, k, 1])[:3].round(4).tolist()
        header.ImageOrientationPatient = (lps[:3, :2] / spacing[:2]).T.ravel().round(7).tolist()
        header.PixelSpacing = spacing[1::-1].round(6).tolist()
        header.RescaleSlope, header.RescaleIntercept = slope, -1024
        stored = ((values[:, :, k].T + 1024) / slope).round().astype(np.uint16)
        header.set_pixel_data(stored, "MONOCHROME2", 16)
        files.append(folder / f"IM {number}.{k * 7 % 19}")
        header.save_as(files[-1], enforce_file_format=True)
    return files


def to_lossless_jpeg(file):
    reader, change = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax()
    reader.SetFileName(str(file))
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
    assert reader.Read()
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer = gdcm.ImageWriter()
    writer.SetFileName(str(file))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write() and pydicom.dcmread(file).file_meta.TransferSyntaxUID.is_compressed


def test_nifti_as_people_save_it(model, expected, tmp_path):
    scans, out = tmp_path / "my scans", tmp_path / "out"
    save_nifti(scans / "plain.nii.gz")
    save_nifti(scans / "uncompressed, ünï.nii")
    save_nifti(scans / "pair.hdr")
    save_nifti(scans / "fourth.nii.gz", CT[..., None])
    save_nifti(scans / "double.nii.gz", CT.astype(float))
    shutil.copy(scans / "plain.nii.gz", scans / "LOUD.NII.GZ")
    raw = gzip.decompress((scans / "plain.nii.gz").read_bytes())
    (scans / "members.nii.gz").write_bytes(gzip.compress(raw[:999]) + gzip.compress(raw[999:]))
    (scans / "._plain.nii.gz").write_bytes(b"what macOS leaves behind")
    big = nibabel.Nifti1Image(CT, AFFINE, nibabel.Nifti1Header(endianness=">"), dtype=np.int16)
    offset = nibabel.Nifti1Image((CT + 1024).astype(np.uint16), AFFINE)
    offset.header.set_slope_inter(1, -1024)
    halves = nibabel.Nifti1Image(CT * np.int16(2), AFFINE)
    halves.header.set_slope_inter(0.5, 0)
    quaternion = nibabel.Nifti1Image(CT, None)
    quaternion.set_qform(AFFINE, 1)
    metres = nibabel.Nifti1Image(CT, np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE)
    metres.header.set_xyzt_units("meter")
    second = nibabel.Nifti2Image(CT, AFFINE)
    for number, image in enumerate([big, offset, halves, quaternion, metres, second]):
        nibabel.save(image, scans / f"variant{number}.nii.gz")

    predict("-m", model, "-i", scans, "-o", out)
    inputs = sorted(scans.glob("[!.]*"))
    assert len(list(out.iterdir())) == len(inputs) == 14
    for path in inputs:
        scan, result = nibabel.load(path), nibabel.load(out / path.name.replace("NII.GZ", "nii.gz"))
        assert_same(np.asarray(result.dataobj), expected())
        assert result.get_data_dtype() == np.uint8
        np.testing.assert_array_equal(result.affine, scan.affine)
        for field in ("qform_code", "sform_code", "xyzt_units", "quatern_b"):
            assert result.header[field] == scan.header[field]


def test_nrrd_and_metaimage(model, expected, tmp_path):
    image, scans = itk_image(tmp_path), tmp_path / "scans"
    scans.mkdir()
    names = ["a.nrrd", "b.nhdr", "c.mha", "d.mhd"]
    for name in names:
        sitk.WriteImage(image, scans / name, useCompression=name < "c")
    shutil.copy(scans / "a.nrrd", scans / "e.NRRD")
    predict("-m", model, "-i", scans, "-o", tmp_path / "out")
    for name in [*names, "e.nrrd"]:
        result = sitk.ReadImage(tmp_path / "out" / name)
        assert_same(sitk.GetArrayFromImage(result).T, expected())
        assert result.IsSameImageGeometryAs(image)


@pytest.mark.parametrize(
    ("source", "target"), [("nrrd", "nii.gz"), ("hdr", "nii"), ("nii.gz", "MHA")]
)
def test_one_format_in_and_another_out(model, expected, tmp_path, source, target):
    image = itk_image(tmp_path)
    sitk.WriteImage(image, tmp_path / f"ct.{source}")
    predict("-m", model, "-i", tmp_path / f"ct.{source}", "-o", tmp_path / f"new/labels.{target}")
    reader = "MetaImageIO" if target == "MHA" else ""
    result = sitk.ReadImage(tmp_path / f"new/labels.{target}", imageIO=reader)
    assert_same(sitk.GetArrayFromImage(result).T, expected())
    assert result.IsSameImageGeometryAs(image, 1e-4, 1e-5)


def test_dicom_series_as_they_come(model, expected, tmp_path):
    scans, out = tmp_path / "scans", tmp_path / "out"
    files = write_series(scans / "strays")
    (scans / "strays/README.txt").write_text("a note")
    save_nifti(scans / "strays/old labels.nii.gz")
    shutil.copy(files[3], scans / "strays/copy")
    write_series(scans / "nested/study/series")
    write_series(scans / "slopes", slopes=[0.5, 0.25, 1] * 6)
    turned = AFFINE @ [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, -1, 17], [0, 0, 0, 1]]
    write_series(scans / "reversed", CT[:, :, ::-1], affine=turned)
    for file in write_series(scans / "lossless"):
        to_lossless_jpeg(file)
    predict("-m", model, "-i", scans, "-o", out, "--ending", "nii.gz")

    as_itk_reads_it = sitk.ReadImage(files)
    assert len(list(out.iterdir())) == 5
    for path in out.iterdir():
        assert_same(load_labels(path), expected())
        assert sitk.ReadImage(path).IsSameImageGeometryAs(as_itk_reads_it, 1e-3, 1e-4)


def test_dicom_seg(model, expected, tmp_path):
    files = write_series(tmp_path / "series")
    # The second time, the first one's SEG is a stray file.
    for name in ("series/seg.dcm", "seg.dcm"):
        predict("-m", model, "-i", tmp_path / "series", "-o", tmp_path / name)
    seg = highdicom.seg.segread(tmp_path / "seg.dcm")
    sources = [pydicom.dcmread(file) for file in files]
    labels = seg.get_pixels_by_source_instance(
        [source.SOPInstanceUID for source in sources], combine_segments=True
    )
    assert_same(labels.T, expected())
    assert [each.SegmentLabel for each in seg.SegmentSequence] == list(LABELS.values())[1:]
    assert seg.FrameOfReferenceUID == sources[0].FrameOfReferenceUID


def test_dicom_that_is_not_one_whole_volume(model, expected, tmp_path):
    scans = tmp_path / "scans"
    write_series(scans / "two", voxels(seed=5), number=4)
    write_series(scans / "two", number=7)
    write_series(scans / "gap")[9].unlink()
    cut = write_series(scans / "cut")[-1]
    cut.write_bytes(cut.read_bytes()[:-100])
    stub = write_series(scans / "stub")[-1]
    stub.write_bytes(stub.read_bytes()[:400])
    said = predict("-m", model, "-i", scans, "-o", tmp_path / "out", status=1)
    for message in ["holds 2 series", "are 6 mm apart, and others 3", "cut: ", "stub: ", "4 of 4"]:
        assert message in said
    assert not list(tmp_path.glob("out/*"))
    predict("-m", model, "-i", scans / "two", "-o", tmp_path / "seven.nii", "--series", 7)
    assert_same(load_labels(tmp_path / "seven.nii"), expected())


def test_tiff_and_zarr(model, expected, tmp_path):
    scans, out = tmp_path / "scans", tmp_path / "out"
    scans.mkdir()
    tifffile.imwrite(scans / "side.tif", CT.T, byteorder=">")
    (scans / "side.json").write_text(json.dumps({"spacing": [3, 1.25, 1.5]}), "utf-8-sig")
    notes = {"axes": "ZYX", "spacing": 3000, "unit": "micron"}
    fiji = {"imagej": True, "resolution": (1 / 1500, 1 / 1250), "metadata": notes}
    tifffile.imwrite(scans / "fiji.TIFF", CT.T.astype("f4"), **fiji)
    notes = {"axes": "ZYX", "PhysicalSizeX": 1500, "PhysicalSizeY": 1250, "PhysicalSizeZ": 3000}
    tifffile.imwrite(scans / "open.ome.tif", CT.T, metadata=notes)
    zarr.create_array(scans / "plain.zarr", data=CT.T, attributes={"spacing": [3, 1.25, 1.5]})
    axes = [{"name": "t"}, {"name": "c"}, *({"name": n, "unit": "micrometer"} for n in "zyx")]
    steps = [
        {"type": "scale", "scale": [1, 1, 3000, 1250, 1500]},
        {"type": "translation", "translation": [0, 0, 7, 8, 9]},
    ]
    image = {"axes": axes, "datasets": [{"path": "s0", "coordinateTransformations": steps}]}
    group = zarr.create_group(
        scans / "ome.zarr", zarr_format=2, attributes={"multiscales": [image]}
    )
    group.create_array("s0", data=CT.T[None, None])
    for _ in range(2):  # The second run replaces the first one's folders.
        predict("-m", model, "-i", scans, "-o", out)

    inside = "-i", scans / "ome.zarr/s0", "-o", scans / "ome.zarr"
    assert "overwrite the scan" in predict("-m", model, *inside, status=1)

    want = expected(CT, UPRIGHT).T
    for name in ("side.tif", "fiji.tiff", "open.ome.tif"):
        assert_same(sitk.GetArrayFromImage(sitk.ReadImage(out / name)), want)
        with tifffile.TiffFile(out / name) as file:
            assert (file.imagej_metadata["spacing"], file.imagej_metadata["unit"]) == (3, "mm")
            assert file.pages.first.resolution == pytest.approx((1 / 1.5, 1 / 1.25))
    assert json.loads((out / "side.json").read_text()) == {"spacing": [3, 1.25, 1.5]}
    assert_same(zarr.open(out / "plain.zarr")[:], want)
    assert zarr.open(out / "plain.zarr").attrs["spacing"] == [3, 1.25, 1.5]
    assert_same(zarr.open(out / "ome.zarr")["0"][:], want)
    (level,) = zarr.open(out / "ome.zarr").attrs["ome"]["multiscales"][0]["datasets"]
    scale, translation = level["coordinateTransformations"]
    assert (scale["scale"], translation["translation"]) == ([3000, 1250, 1500], [7, 8, 9])


def test_a_folder_of_tiff_slices_with_its_spacing_given(model, expected, tmp_path):
    (tmp_path / "slices").mkdir()
    for k, plane in enumerate(CT.T):
        tifffile.imwrite(tmp_path / f"slices/z{k + 1}.tif", plane)
    words = "-m", model, "-i", tmp_path / "slices", "-o", tmp_path / "labels.tif"
    assert "unknown" not in predict(*words, "--spacing", 1.5, 1.25, 3)
    assert_same(tifffile.imread(tmp_path / "labels.tif").T, expected(CT, UPRIGHT))
    (tmp_path / "slices.json").write_text('{"spacing": [3, "n/a", 1]}')
    assert "slices.json gives no usable spacing" in predict(*words, status=1)
    (tmp_path / "slices/z9.tif").unlink()
    assert "missing" in predict(*words, status=1)


def test_nnunets_readers_keep_their_habits(expected, tmp_path):
    """Its TIFF reader ignores the file's own spacing, and ITK reads a NIfTI file's NaN as 0."""
    model = write_pipeline(tmp_path / "tiff", about={"tool": "nnunet", "reader": "Tiff3DIO"})
    notes = {"axes": "ZYX", "spacing": 2, "unit": "um"}
    tifffile.imwrite(tmp_path / "x.tif", CT.T, imagej=True, resolution=(4, 4), metadata=notes)
    assert "1 mm" in predict("-m", model, "-i", tmp_path / "x.tif", "-o", tmp_path / "y.tif")
    assert_same(tifffile.imread(tmp_path / "y.tif").T, expected(CT, np.eye(4)))

    model = write_pipeline(tmp_path / "itk", about={"tool": "nnunet", "reader": "SimpleITKIO"})
    scan = save_nifti(tmp_path / "x.nii", np.where(CT % 50 == 0, np.nan, CT).astype("f4"))
    assert "count as 0" in predict("-m", model, "-i", scan, "-o", tmp_path / "y.nii")
    as_itk_reads_it = sitk.GetArrayFromImage(sitk.ReadImage(scan)).T
    assert_same(load_labels(tmp_path / "y.nii"), expected(as_itk_reads_it))


def test_a_tool_that_reads_through_nibabel_ignores_the_unit(expected, tmp_path):
    image = nibabel.Nifti1Image(CT, AFFINE)
    image.header.set_xyzt_units("micron")
    nibabel.save(image, tmp_path / "x.nii")
    model = write_pipeline(tmp_path / "bundle", about={"tool": "monai"})
    predict("-m", model, "-i", tmp_path / "x.nii", "-o", tmp_path / "y.nrrd")
    result = sitk.ReadImage(tmp_path / "y.nrrd")
    assert_same(sitk.GetArrayFromImage(result).T, expected())
    assert result.GetSpacing() == pytest.approx((0.0015, 0.00125, 0.003))
