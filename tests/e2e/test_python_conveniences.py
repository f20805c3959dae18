"""Python as people write it: plain volumes, images, tensors, asyncio, MONAI and notebooks."""

import asyncio
import importlib
import json
import re

import nibabel
import numpy as np
import onnx
import pytest
import SimpleITK as sitk
import torch
import zarr
from scipy import ndimage

import cuboid
from onnx_graphs import Net, onnx_runtime
from predicting import LABELS, environment, oblique_affine, save_nifti, voxels, write_pipeline

X = np.random.default_rng(1).standard_normal((12, 14, 16), np.float32)
W = np.random.default_rng(2).standard_normal((3, 3, 3))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    net = Net()
    x = net.input(X[None, None], ["n", 1, "d", "h", "w"], "image")
    onnx.save(net.model(net.conv(net.Relu(net.conv(x, 1, 8)), 8, 3)), folder / "small.onnx")
    net = Net()
    x = net.Transpose(net.input(X[None, ..., None], ["n", "d", "h", "w", 1]), perm=[0, 4, 1, 2, 3])
    onnx.save(
        net.model(net.Transpose(net.conv(x, 1, 3), perm=[0, 2, 3, 4, 1])), folder / "keras.onnx"
    )
    write_pipeline(folder / "tissue")
    write_pipeline(folder / "pair", channels=2)
    return folder


@pytest.fixture(scope="module")
def server(start_module_server, models):
    flags = "--metrics-listen", "127.0.0.1:0", "--stall-timeout", "1000"
    return start_module_server("--model-dir", models, *flags)


@pytest.fixture(scope="module")
def client(server):
    with cuboid.Client(server.address) as client:
        yield client


@pytest.mark.parametrize("formats", [("NDHWC", "DHWIO"), ("nchw", "OIHW"), ("HWCN", "HWIO")])
def test_a_plain_volume_is_convolved(client, formats):
    ct = voxels()
    got = client.conv3d(ct, W, data_format=formats[0], filter_format=formats[1])
    want = ndimage.correlate(ct.astype(float), W, mode="constant")
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, want, atol=2e-5 * abs(want).max())


def test_a_zarr_volume_is_pooled_into_another(client, tmp_path):
    ct = voxels((64, 80, 130))
    source = zarr.create_array(tmp_path / "x.zarr", data=ct)
    out = zarr.create_array(tmp_path / "y.zarr", shape=(32, 40, 65), dtype="f4")
    client.max_pool3d(source, 2, out=out)
    np.testing.assert_array_equal(out[:], ct.reshape(32, 2, 40, 2, 65, 2).max((1, 3, 5)))


def test_a_model_drops_only_the_added_axes_that_are_still_of_length_one(client, models):
    (want,) = onnx_runtime(models / "small.onnx", {"image": X[None, None]}).values()
    for given, expected in [(X, want[0]), (X[None], want[0]), (X[None, None], want)]:
        np.testing.assert_allclose(client.run("small", given), expected, atol=1e-4, strict=True)
    np.testing.assert_array_equal(client.run("small", X, argmax=True), want[0].argmax(0))
    (want,) = onnx_runtime(models / "keras.onnx", {"x0": X[None, ..., None]}).values()
    np.testing.assert_allclose(client.run("keras", X), want[0], atol=1e-4, strict=True)


def test_the_grid_counts_the_callers_axes(client):
    with client.stream("avg_pool3d", X, window=(2, 1, 4)) as stream:
        assert stream.outputs[0].shape == (6, 14, 4)
        assert stream.outputs[0].grid == tuple(
            cuboid.GridAxis(axis, axis, (size - 1) / 2, size) for axis, size in enumerate((2, 1, 4))
        )


def test_a_pipeline_names_its_channels_and_labels(client):
    (pair,) = (model for model in client.models() if model.name == "pair")
    assert (pair.platform, pair.channel_names, pair.label_names) == (
        "pipeline",
        ("CT", "MR"),
        LABELS,
    )


def test_images_come_back_as_images(client, tmp_path):
    image = nibabel.load(save_nifti(tmp_path / "ct.nii.gz"))
    want = client.run("tissue", voxels(), affine=image.affine)
    assert len(np.unique(want)) == 4

    labels = client.run("tissue", image)
    np.testing.assert_array_equal(labels.dataobj, want, strict=True)
    np.testing.assert_array_equal(labels.affine, image.affine)

    itk_image = sitk.ReadImage(tmp_path / "ct.nii.gz")
    both = client.run("tissue", itk_image, outputs=["labels", "probabilities"])
    assert (want == sitk.GetArrayFromImage(both["labels"]).T).mean() > 0.999
    assert (want == sitk.GetArrayFromImage(both["probabilities"]).argmax(-1).T).mean() > 0.999
    assert both["labels"].IsSameImageGeometryAs(itk_image)


def test_several_images_are_channels(client):
    first, second = (nibabel.Nifti1Image(voxels(seed=n), oblique_affine()) for n in (0, 1))
    want = client.run("pair", np.stack([first.dataobj, second.dataobj]), affine=first.affine)
    np.testing.assert_array_equal(client.run("pair", [first, second]).dataobj, want[0])
    both = nibabel.concat_images([first, second])
    assert (client.run("pair", both).dataobj == want[0]).mean() > 0.999
    with pytest.raises(cuboid.InvalidArgument, match="different grids"):
        client.run("pair", [first, second.slicer[::-1]])
    for name in ("small", "transpose"):
        with pytest.raises(cuboid.InvalidArgument, match="pipeline"):
            client.run(name, first)


def test_pytorch_tensors(client):
    x = torch.tensor(X, requires_grad=True)
    np.testing.assert_array_equal(client.conv3d(x, torch.tensor(W)), client.conv3d(X, W))
    out = torch.empty(16, 14, 12, dtype=torch.bfloat16)
    assert client.transpose(x.bfloat16(), out=out) is out
    assert torch.equal(out, x.bfloat16().permute(2, 1, 0))


def test_progress_counts_windows(client):
    seen = []
    client.run("small", X, window=8, overlap=0, progress=seen.append)
    assert (seen[-1].windows_done, seen[-1].windows_total, seen[-1].fraction) == (8, 8, 1)


def test_the_profile_as_data_as_a_table_and_as_a_trace(client, capsys, tmp_path):
    profiles = []
    client.run("small", X, profile=profiles.append)
    (profile,) = profiles
    first, second = (node for node in profile.nodes if node.kind == "Conv")
    assert (first.name, first.shape, second.name) == ("conv0", (1, 12, 14, 16, 8), "conv2")
    assert second.flops == 2 * X.size * 27 * 8 * 3 and second.seconds > 0

    client.run("small", X, profile=True)
    table = capsys.readouterr().err
    assert re.search(r"^name +kind +shape +algorithm +ms +share +GFLOP/s$", table, re.M)
    assert re.search(r"^conv0 +Conv +1x12x14x16x8 ", table, re.M)
    assert re.search(r"^Conv +2 ", table, re.M) and re.search(r"^total .* 100.0%", table, re.M)

    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    microseconds = sum(event["dur"] for event in events if event["name"] == "conv2")
    assert microseconds == pytest.approx(second.seconds * 1e6)
    with client.stream("small", X) as stream:
        assert list(stream) and stream.profile is None


def test_asyncio_requests_run_side_by_side(client, server):
    async def main():
        async with cuboid.AsyncClient(server.address) as remote:
            results = await asyncio.gather(*(remote.conv3d(X, W * n) for n in range(1, 41)))
            whole = np.empty_like(X.T)
            async with remote.stream("transpose", X) as stream:
                async for chunk in stream:
                    whole[chunk.index] = chunk.data
            with pytest.raises(cuboid.NotFound):
                await remote.run("absent", X)
            assert stream.compute_us is not None and await remote.models() == client.models()
        async with cuboid.AsyncClient(client) as borrowing:
            await borrowing.models()
        return results, whole

    results, whole = asyncio.run(main())
    np.testing.assert_array_equal(results[39], client.conv3d(X, W * 40))
    np.testing.assert_array_equal(whole, X.T)


def test_cancelling_a_coroutine_cancels_the_servers_work(server):
    endless = np.broadcast_to(np.float32(1), (10**6, 256, 256))

    async def consume(started):
        async with cuboid.AsyncClient(server.address).stream("max_pool3d", endless, window=2) as s:
            async for _ in s:
                started.set()

    async def main():
        task = asyncio.create_task(consume(started := asyncio.Event()))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        huge = cuboid.AsyncClient(server.address).max_pool3d(endless, 128)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(huge, 0.5)
        while not any(n for name, n in server.metrics().items() if "CANCELLED" in name):
            await asyncio.sleep(0.02)

    asyncio.run(main())


def test_the_monai_inferer_is_a_change_of_import(client, models, monkeypatch):
    from cuboid.monai import SlidingWindowInferer  # First, as it mends PyTorch for MONAI.

    monai = importlib.import_module("monai")

    monkeypatch.setenv("PATH", environment()["PATH"])
    torch.manual_seed(0)
    network = monai.networks.nets.UNet(3, 1, 3, (4, 8), (2,), num_res_units=1).eval()
    x = monai.data.MetaTensor(torch.randn(2, 1, 20, 16, 12), meta={"patient": 7})
    arguments = {"roi_size": (8, -1, 16), "sw_batch_size": 4, "overlap": 0.5, "mode": "gaussian"}
    ours, theirs = (
        SlidingWindowInferer(**arguments),
        monai.inferers.SlidingWindowInferer(**arguments),
    )
    with torch.no_grad():
        for _ in range(2):
            got = ours(x, network)
            torch.testing.assert_close(got, theirs(x, network), atol=1e-3, rtol=0)
            next(network.parameters()).data.neg_()
    assert got.meta["patient"] == 7
    with pytest.raises(cuboid.InvalidArgument, match="training mode"):
        ours(x, network.train())
    with pytest.raises(cuboid.InvalidArgument, match="cval"):
        SlidingWindowInferer(8, cval=-1000)
    ours.close()

    served = SlidingWindowInferer(8, client=client, model="small")
    np.testing.assert_array_equal(served(x, None), client.run("small", x, window=8))


def test_progress_in_a_notebook_is_one_bar_that_is_redrawn(server, tmp_path, monkeypatch):
    from jupyter_client.manager import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    kernel = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"))
    kernel.start_kernel(env=environment(), cwd=tmp_path)
    notebook, messages = kernel.blocking_client(), []
    try:
        notebook.start_channels()
        notebook.wait_for_ready(120)
        cell = f"""import cuboid, numpy
y = cuboid.Client("{server.address}").transpose(numpy.ones((99, 99, 99)), progress=True)"""
        notebook.execute_interactive(cell, output_hook=messages.append, timeout=120)
    finally:
        notebook.stop_channels()
        kernel.shutdown_kernel(now=True)
    shown = [each for each in messages if each["msg_type"] not in ("status", "execute_input")]
    kinds = [each["msg_type"] for each in shown]
    assert kinds[0] == "display_data" and set(kinds[1:]) == {"update_display_data"}
    assert '<progress value="1.000">' in shown[-1]["content"]["data"]["text/html"]
