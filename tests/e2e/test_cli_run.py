"""`cuboid run` and `cuboid models`: axes, types, geometry, previews, progress and failures."""

import contextlib
import os
import pty
import signal
import subprocess
import time

import grpc
import nibabel
import numpy as np
import onnx
import onnx.parser
import psutil
import pytest
from nibabel.affines import apply_affine
from PIL import Image
from scipy import ndimage

from command_line import CommandLine

AFFINE = nibabel.affines.from_matvec(
    nibabel.eulerangles.euler2mat(0.2, 0.1, -0.3) @ np.diag([-1.5, 2, 3]), [10, -20, 30]
)
MODELS = {
    "two": """(float[N,C,D,H,W] x, float[N,C,D,H,W] y)
        => (float[N,C,D,H,W] sum, float[N,C,d,h,w] half)
        { sum = Add(x, y)  half = AveragePool<kernel_shape=[2,2,2], strides=[2,2,2]>(x) }""",
    "sign": """(float[1,1,D,H,W] x) => (float[1,2,D,H,W] scores)
        { minus = Neg(x)  scores = Concat<axis=1>(minus, x) }""",
    "last": "(float[N,D,H,W,1] x) => (float[N,D,H,W,1] y) { y = Neg(x) }",
    "mean": """(float[N,C,D,H,W] x) => (float[N,C] y)
        { pooled = GlobalAveragePool(x)  y = Flatten(pooled) }""",
    "odd": "(float[N] x) => (float[N] y) { y = Det(x) }",
}


@pytest.fixture(scope="module")
def server(start_module_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, graph in MODELS.items():
        text = f'<ir_version: 8, opset_import: ["": 17]> {name} {graph}'
        onnx.save(onnx.parser.parse_model(text), folder / f"{name}.onnx")
    return start_module_server("--model-dir", folder)


@pytest.fixture
def cli(bin_dir, tmp_path, server):
    return CommandLine(bin_dir, tmp_path, server.address)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f4")


def flags(parameters):
    return [word for parameter in parameters.split() for word in ("-p", parameter)]


def correlate(x, k):
    return ndimage.correlate(x.astype("f8"), k, mode="constant")


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 2e-5 * np.abs(expected).max()


def test_operators_on_a_real_mri(cli, shared_dir):
    path = shared_dir / "brain" / "t1.nii.gz"
    t1 = nibabel.load(path)
    x = np.asarray(t1.dataobj)
    k = noise(3, 3, 3).astype("f8")
    cli.save("k.npy", k)
    out = cli.run("conv3d", path, "--input", "filter=k.npy", "--preview", "p.png", to="out.nii.gz")
    assert out.get_data_dtype() == "f4"
    assert_close(out.get_fdata(), correlate(x, k))
    np.testing.assert_array_equal(out.affine, t1.affine)
    assert np.asarray(Image.open(cli.folder / "p.png")).std() > 10

    np.testing.assert_array_equal(cli.run("transpose", path), x.T, strict=True)
    blocks = cli.run("space_to_batch", path, *flags("block_shape=2,2,2 paddings=0,1,0,1,0,1"))
    assert blocks.shape == (8, 91, 96, 109)
    np.testing.assert_array_equal(blocks[5], np.pad(x, (0, 1))[1::2, 0::2, 1::2], strict=True)


@pytest.mark.parametrize(
    "parameters", ["", "data_format=ncdhw filter_format=OIDHW", "data_format=HWCN"]
)
def test_a_plain_volume_and_filter_fit_any_format(cli, parameters):
    x, k = (noise(6, 7, 8) * 50).astype("i2"), noise(3, 1, 5)
    cli.save("k.npy", k)
    result = cli.run("conv3d", cli.save("x.npy", x), "--input", "filter=k.npy", *flags(parameters))
    assert_close(result, correlate(x, k))


@pytest.mark.parametrize("operator", ["conv3d", "conv3d_transpose"])
def test_a_plain_filter_treats_each_volume_of_a_series_alone(cli, operator):
    x, k = noise(6, 7, 8, 3), noise(3, 3, 3)
    cli.save("k.npy", k if operator == "conv3d" else np.flip(k))
    image = nibabel.Nifti1Image(x, AFFINE)
    image.header["pixdim"][4] = 2.5
    image.header.set_xyzt_units("mm", "sec")
    image.to_filename(cli.folder / "x.nii")
    result = cli.run(operator, "x.nii", "--input", "filter=k.npy", to="y.nii")
    assert_close(result.get_fdata(), correlate(x, k[..., None]))
    assert result.header.get_zooms()[3] == 2.5
    assert result.header.get_xyzt_units() == ("mm", "sec")


def test_output_channels_stay_and_come_last_in_nifti(cli):
    x, k = noise(6, 7, 8), noise(3, 3, 3, 1, 2)
    words = [cli.save("x.npy", x), "--input", "filter=" + cli.save("k.npy", k)]
    words += ["--input", "bias=" + cli.save("b.npy", np.array([1, 2]))]
    expected = np.stack([correlate(x, k[..., 0, c]) + c + 1 for c in range(2)], axis=-1)
    assert_close(cli.run("conv3d", *words), expected)
    words += flags("data_format=NCDHW")
    assert_close(cli.run("conv3d", *words), np.moveaxis(expected, -1, 0))
    assert_close(cli.run("conv3d", *words, to="y.nii").get_fdata(), expected)


def field(affine, shape):
    """Linear in space, so any symmetric average of it is its value at the window's centre."""
    return apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)) @ [1, 10, 100]


@pytest.mark.parametrize(
    ("model", "parameters", "taps"),
    [
        ("conv3d", "strides=2", np.full((3, 3, 3), 1 / 27)),
        ("conv3d", "strides=1,2,3 padding=valid", np.full((2, 3, 4), 1 / 24)),
        ("conv3d", "dilations=[2,1,1] padding=0,1,2,0,1,1", np.full((3, 2, 1), 1 / 6)),
        ("conv3d_transpose", "strides=2,1,1", np.array([1, 3, 3, 1]).reshape(4, 1, 1) / 4),
        ("conv3d_transpose", "strides=1,2,1 padding=VALID", np.array([[[0.5], [1], [0.5]]])),
        ("avg_pool3d", "window=2", None),
        ("avg_pool3d", "window=3 strides=2,1,2 padding=SAME", None),
        ("transpose", "perm=1,-1,0", None),
        ("transpose", "", None),
        ("space_to_batch", "block_shape=2,3,1 paddings=1,1,2,1,0,0", None),
    ],
)
def test_results_keep_their_place_in_space(cli, model, parameters, taps):
    cli.save("x.nii", field(AFFINE, (14, 15, 16)), AFFINE)
    extra = [] if taps is None else ["--input", "filter=" + cli.save("k.npy", taps)]
    result = cli.run(model, "x.nii", *flags(parameters), *extra, to="y.nii")
    values = result.get_fdata().reshape(*result.shape[:3], -1)[..., 0]
    inside = (slice(2, -2),) * 3 if min(values.shape) > 4 else ...
    for affine in (result.get_sform(), result.get_qform()):
        np.testing.assert_allclose(values[inside], field(affine, values.shape)[inside], atol=0.01)


def test_space_to_batch_and_back_through_nifti(cli):
    x = noise(5, 6, 7)
    cli.save("x.nii", x, AFFINE)
    cli.run("space_to_batch", "x.nii", *flags("block_shape=2,2,2 paddings=1,0,0,0,0,1"), to="b.nii")
    back = cli.run(
        "batch_to_space", "b.nii", *flags("block_shape=2,2,2 crops=1,0,0,0,0,1"), to="y.nii"
    )
    np.testing.assert_array_equal(back.get_fdata(), x)
    np.testing.assert_allclose(back.affine, AFFINE, atol=1e-5)


def test_normalize_goes_by_the_finite_values(cli):
    x = noise(50, 60, 70).astype("f8") + 1e6
    x[0, 0, 0] = np.nan
    words = ["transpose", cli.save("x.npy", x), *flags("perm=0,1,2"), "--normalize"]
    spread = np.nanmax(x) - np.nanmin(x)
    np.testing.assert_allclose(cli.run(*words, "minmax"), (x - np.nanmin(x)) / spread, atol=1e-8)
    expected = (x - np.nanmean(x)) / np.nanstd(x)
    np.testing.assert_allclose(cli.run(*words, "zscore"), expected, atol=1e-7)
    cli.save("x.npy", np.full((2, 2, 2), 7, "u1"))
    np.testing.assert_array_equal(cli.run(*words, "zscore"), np.zeros((2, 2, 2), "f4"), strict=True)


def test_dtype_converts_or_refuses(cli):
    cli.save("x.npy", np.array([1.0, 255]))
    assert cli.run("transpose", "x.npy", "--dtype", "uint8").dtype == "u1"
    assert cli.run("transpose", "x.npy", "--dtype", "BF16").tolist() == [1, 255]
    error = cli.error("run", "transpose", "x.npy", "--dtype", "int8", "-o", "y.npy")
    assert "255 does not fit the type INT8" in error


def test_models_get_the_axes_that_they_declare(cli):
    x = noise(4, 5, 6)
    cli.save("x.nii", x, AFFINE)
    np.testing.assert_array_equal(cli.run("sign", "x.nii"), [-x, x])
    scores = cli.run("sign", "x.nii", to="y.nii").get_fdata()
    np.testing.assert_array_equal(scores, np.stack([-x, x], axis=-1))
    np.testing.assert_array_equal(cli.run("last", "x.nii"), -x)
    series = noise(4, 5, 6, 3)
    expected = series.mean(axis=(0, 1, 2))
    assert_close(cli.run("mean", cli.save("series.nii", series, AFFINE)), expected)
    assert_close(cli.run("mean", cli.save("series.npy", np.moveaxis(series, -1, 0))), expected)


def test_a_model_with_several_inputs_and_outputs(cli):
    x = field(AFFINE, (4, 6, 8))
    words = ["run", "two", cli.save("x.nii", x, AFFINE)]
    words += ["--input", "y=" + cli.save("y.npy", np.ones(x.shape, "u1"))]
    assert "-o half=FILE" in cli(*words, "-o", "first.npy")
    cli(*words, "-o", "half=half.nii", "-o", "sum=sum.npy")
    for name in ("first.npy", "sum.npy"):
        assert_close(np.load(cli.folder / name), x + 1)
    half = nibabel.load(cli.folder / "half.nii")
    assert_close(half.get_fdata(), field(half.affine, (2, 3, 4)))
    assert "only [sum,half]" in cli.error(*words, "-o", "halve=z.npy")
    assert "twice" in cli.error(*words, "-o", "z.npy", "-o", "./z.npy")


def test_preview_colours_labels_over_the_upright_image(cli):
    x = -np.ones((20, 20, 20), "f4")
    x[:, :, :5] = -2
    x[:8, :, 12:] = 1  # The subject's right, superior.
    cli.save("x.nii", x, np.diag([-1, 1, 1, 1]))
    labels = cli.run("sign", "x.nii", *flags("argmax=true"), "--preview", "p.png", to="y.nii")
    np.testing.assert_array_equal(np.asarray(labels.dataobj), (x > 0).astype("u1"), strict=True)
    coronal = np.array_split(np.asarray(Image.open(cli.folder / "p.png")), 3, axis=1)[1]
    assert np.ptp(coronal[60, -60]) > 50
    assert coronal[60, 60].tolist() == [85] * 3
    assert coronal[-60, -60].tolist() == [0] * 3


def test_models_lists_shapes_and_state(cli):
    lines = [" ".join(line.split()) for line in cli("models").splitlines()]
    assert "sign 1 onnx ready x FP32 [1,1,?,?,?] scores FP32 [1,2,?,?,?]" in lines
    assert any(line.startswith("conv3d 1 builtin ready") for line in lines)
    assert any(line.startswith("odd 1 onnx unavailable") for line in lines)
    assert any(line.startswith("odd: ") and "Det" in line for line in lines)


def test_mistakes_get_one_line(cli):
    def error(model, *words, to="y.npy"):
        return cli.error("run", model, "x.npy", "-o", to, *words)

    cli.save("x.npy", noise(4, 4, 4))
    cli.save("k.npy", noise(3, 3, 3, 2, 1))
    assert "channel" in error("conv3d", "--input", "filter=k.npy")
    assert "filter" in error("conv3d")
    assert "cuboid models" in error("no\nsuch")
    assert "Det" in error("odd")
    assert "prem" in error("transpose", "-p", "prem=0")
    assert "KEY=VALUE" in error("transpose", "-p", "perm")
    assert "cuboid run --help" in error("transpose", "--normalize", "softly")
    assert ".png" in error("transpose", "--preview", "p.jpg")
    assert "No such file" in error("transpose", to="absent/y.npy")
    assert "Examples:" in cli("run", "--help")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run conv3d x.npy -o y.npy -p argmax", "KEY=VALUE"),
        ("run conv3d x.npy -o y.npy -p filter=k.npy", "--input filter=k.npy"),
        ("run conv3d x.npy -o y.npy --input k.npy", "NAME=FILE"),
        ("run conv3d x.npy -o y.txt", ".nii.gz"),
        ("load conv3d --shape big", "--shape"),
        ("models --server http://127.0.0.1:1", "HOST:PORT"),
        ("health --tls-cert c.pem", "--tls-key"),
    ],
)
def test_a_wrong_flag_exits_with_2(cli, words, message):
    assert message in cli.error(*words.split(), statuses=[2])


def test_models_loads_and_unloads(cli, start_server):
    where = ["--server", start_server("--model-dir", cli.folder).address]
    text = f'<ir_version: 8, opset_import: ["": 17]> late {MODELS["last"]}'
    onnx.save(onnx.parser.parse_model(text), cli.folder / "late.onnx")
    x = noise(4, 5, 6)
    run = ["run", "late", cli.save("x.npy", x), "-o", "y.npy", *where]
    assert "cuboid models --load late" in cli.error(*run)
    assert "late 1 onnx ready" in " ".join(cli("models", "--load", "late", *where).split())
    np.testing.assert_array_equal(cli.run("late", "x.npy", *where), -x)
    cli("models", "--unload", "late", *where)
    assert "unloaded" in cli.error(*run)
    assert "no model 'absent'" in cli.error("models", "--load", "absent", *where, statuses=[1])


def test_a_server_that_is_gone(cli, start_server):
    gone = start_server()
    assert cli("health", "--server", gone.address) == "serving\n"
    gone.stop()
    cli.save("x.npy", noise(2))
    error = cli.error("run", "transpose", "x.npy", "-o", "y.npy", "--server", gone.address)
    assert gone.address in error and "start cuboid-server" in error
    cli.error("health", "--server", gone.address, "--retries", 0)


def sparse_volume(cli, depth):
    x = np.lib.format.open_memmap(cli.folder / "x.npy", "w+", "u1", (depth, 512, 512))
    x[-1, -1, -1] = 9
    x.flush()


def test_memory_does_not_grow_with_the_volume(cli):
    sparse_volume(cli, 1200)
    process = cli.start("run", "max_pool3d", "x.npy", *flags("window=2,1,2"), "-o", "y.npy")
    peak = 0
    while process.poll() is None:
        peak = max(peak, psutil.Process(process.pid).memory_info().rss)
        time.sleep(0.01)
    assert process.communicate()[1] == ""
    assert np.load(cli.folder / "y.npy", mmap_mode="r")[-1, -1, -1] == 9
    assert peak < 200e6  # Each file has 315 MB, and the input 1258 MB once converted.
    (cli.folder / "y.npy").unlink()


def test_a_run_starts_over_when_its_replica_is_killed(cli, start_server):
    first = start_server()
    x = np.arange(64 * 512 * 512, dtype="i4").reshape(64, 512, 512)
    words = [cli.save("x.npy", x), *flags("perm=0,2,1"), "--server", first.address]
    process = cli.start("run", "transpose", *words, "--retries", 30, "-o", "y.npy")
    with contextlib.suppress(FileNotFoundError):  # On a busy machine, the run may finish first.
        while process.poll() is None and not any(p.stat().st_size for p in cli.folder.glob(".*")):
            time.sleep(0.001)
    first.process.kill()
    first.process.wait()
    start_server("--listen", first.address)
    assert process.communicate()[1] == ""
    np.testing.assert_array_equal(np.load(cli.folder / "y.npy"), x.transpose(0, 2, 1))


def test_progress_on_a_terminal_and_ctrl_c(cli, start_server):
    server = start_server("--metrics-listen", "127.0.0.1:0")
    sparse_volume(cli, 100_000)
    cli.save("k.npy", noise(5, 5, 5))
    before = cli.files()
    terminal, other_end = pty.openpty()
    words = ["x.npy", "--input", "filter=k.npy", *flags("strides=1,16,16"), "-o", "y.npy"]
    process = cli.start("run", "conv3d", *words, "--server", server.address, stderr=other_end)
    os.close(other_end)
    shown = b""
    while b"received" not in shown or not shown.endswith(b" left"):
        shown += os.read(terminal, 4096)
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(OSError):  # Linux ends a terminal's output with EIO.
        while more := os.read(terminal, 4096):
            shown += more
    process.communicate()
    assert process.returncode == -signal.SIGINT
    assert b"cuboid: interrupted" in shown
    assert cli.files() == before
    while not any("CANCELLED" in name and count for name, count in server.metrics().items()):
        time.sleep(0.01)


def test_mutual_tls_and_a_token(cli, start_server):
    def certificate(name):
        options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        options += f" -keyout {name}.key -out {name}.pem"
        subject = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}"]
        command = ["openssl", *options.split(), *subject]
        subprocess.run(command, cwd=cli.folder, check=True, capture_output=True)
        return ["--tls-cert", cli.folder / f"{name}.pem", "--tls-key", cli.folder / f"{name}.key"]

    own, identity = certificate("cuboid.test"), certificate("client")
    (cli.folder / "token").write_bytes(b"\xef\xbb\xbf# my tokens\r\n\r\n open sesame \r\n")
    token = ["--token-file", cli.folder / "token"]
    server = start_server(*own, "--tls-client-ca", identity[1], *token)
    where = ["--server", server.address]
    trust = [*where, "--tls-ca", own[1], "--tls-server-name", "cuboid.test"]

    x = noise(70, 70, 70)
    result = cli.run("transpose", cli.save("x.npy", x), *trust, *identity, *token)
    np.testing.assert_array_equal(result, x.T)
    load = ["load", "transpose", "--api", "oip", "--warmup", 0, "--duration", 0.1]
    cli(*load, *trust, *identity, *token)
    cli("health", *trust, *identity)
    assert "--token-file" in cli.error("models", *trust, *identity)
    for flawed in (where, trust, [*where, "--tls-ca", own[1], *identity]):
        assert "--tls" in cli.error("models", *flawed, *token, "--retries", 0)
    for flawed, message in [
        (["--tls-ca", own[3]], "cuboid.test.key holds no certificate"),
        ([*identity[:2], *own[2:]], "cuboid.test.key is not the key of the certificate"),
        ([*identity[:3], identity[1]], "client.pem holds no private key"),
        (["--server", f"localhost:{server.port}", *trust[2:]], "need a client certificate"),
    ]:
        assert message in cli.error("models", *flawed, "--retries", 1)


def test_a_comment_is_no_token_and_a_byte_order_mark_no_part_of_one(cli, start_server):
    (cli.folder / "tokens").write_bytes(b"\xef\xbb\xbffirst\n  # my tokens\nsecond\n")
    server = start_server("--token-file", cli.folder / "tokens")
    assert "conv3d" in cli("models", "--server", server.address, "--token-file", "tokens")
    with grpc.insecure_channel(server.address) as channel:
        ask = channel.unary_unary("/cuboid.v1.Inference/ListModels")
        for token in ("first", "second"):
            assert b"conv3d" in ask(b"", metadata=[("authorization", f"Bearer {token}")])
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            ask(b"", metadata=[("authorization", "Bearer # my tokens")])
