"""The model directory: versions, loading and reloading, and files that must be refused."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException

import cuboid
from onnx_graphs import Net

ONES = np.ones((1, 1, 4, 4, 4), np.float32)


def multiplier(factor):
    n = Net()
    return n.model(n.Conv(n.input(ONES), ONES[:, :, :1, :1, :1] * factor))


def save(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())


class Served:
    def __init__(self, server):
        self.client = cuboid.Client(server.address, attempts=1)
        self.triton = InferenceServerClient(server.address)

    def factor(self, name, **options):
        (value,) = np.unique(self.client.run(name, {"x0": ONES}, **options))
        return value

    def index(self, name):
        models = self.triton.get_model_repository_index().models
        return {each.version: (each.state, each.reason) for each in models if each.name == name}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def serve(start_server, folder):
    started = []

    def start(*flags):
        started.append(Served(start_server("--model-dir", folder, *flags)))
        return started[-1]

    yield start
    for each in started:
        each.client.close()
        each.triton.close()


def test_versions(serve, folder):
    for version in (2, 10):
        save(multiplier(version), folder / "net" / str(version) / "model.onnx")
    (folder / "net" / "11").mkdir()
    (folder / "net" / "config.pbtxt").write_text('name: "net"')
    served = serve()
    assert (served.factor("net"), served.factor("net", version=2)) == (10, 2)
    assert served.triton.get_model_metadata("net").versions == ["2", "10"]
    assert served.index("net")["11"][0] == "UNAVAILABLE"
    with pytest.raises(cuboid.NotFound, match=r"no version '3', only \[2,10,11\]"):
        served.factor("net", version=3)
    with pytest.raises(cuboid.Unavailable, match="net/11/model.onnx"):
        served.factor("net", version=11)


def test_load_and_unload(serve, folder):
    served = serve()
    save(multiplier(3), folder / "Late.ONNX")
    assert served.index("Late") == {
        "1": ("UNAVAILABLE", "not loaded; 'cuboid models --load Late' loads it")
    }
    served.triton.load_model("Late")
    assert (served.factor("Late"), served.index("Late")) == (3, {"1": ("READY", "")})
    served.triton.unload_model("Late")
    assert not served.triton.is_model_ready("Late")
    with pytest.raises(cuboid.Unavailable, match="unloaded"):
        served.factor("Late")
    served.triton.load_model("Late")
    assert served.factor("Late") == 3
    with pytest.raises(InferenceServerException, match="built in"):
        served.triton.unload_model("conv3d")


def test_python_loads_and_unloads(serve, folder):
    served = serve()
    save(multiplier(3), folder / "late.onnx")
    with pytest.raises(cuboid.NotFound, match="--load"):
        served.factor("late")
    served.client.load_model("late")
    assert served.factor("late") == 3
    served.client.unload_model("late")
    with pytest.raises(cuboid.Unavailable, match="^the model 'late' is not ready: unloaded"):
        served.factor("late")
    with pytest.raises(cuboid.NotFound, match="no model 'absent'"):
        served.client.load_model("absent")


def test_no_file_in_a_models_folder_is_skipped_in_silence(serve, folder):
    misplaced = {"v": "v/v1/model.onnx", "named": "named/net.onnx", "both": "both/new/model.onnx"}
    for path in ("plain/model.onnx", "both/2/model.onnx", *misplaced.values()):
        save(multiplier(4), folder / path)
    served = serve()
    served.client.load_model("both")
    assert (served.factor("plain", version=1), served.factor("both")) == (4, 4)
    for name, path in misplaced.items():
        state, reason = served.index(name)[""]
        assert state == "UNAVAILABLE" and path in reason and f"{name}/VERSION/model.onnx" in reason
    with pytest.raises(cuboid.InvalidArgument, match="v/v1/model.onnx"):
        served.client.load_model("v")


def test_reload_drops_no_request(serve, folder):
    save(multiplier(1), folder / "net.onnx")
    served = serve()
    done = threading.Event()

    def traffic():
        seen = [served.factor("net")]
        while not done.is_set():
            seen.append(served.factor("net"))
        return seen

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(traffic) for _ in range(3)]
        try:
            for factor in range(2, 30):
                save(multiplier(factor), folder / "net.onnx")
                served.triton.load_model("net")
                assert served.factor("net") == factor
        finally:
            done.set()
    for caller in callers:
        assert caller.result() == sorted(caller.result())


def test_a_failed_reload_keeps_the_old_version(serve, folder):
    save(multiplier(5), folder / "net.onnx")
    served = serve()
    (folder / "net.onnx").write_bytes(multiplier(6).SerializeToString()[:40])
    with pytest.raises(InferenceServerException, match="cut short"):
        served.triton.load_model("net")
    state, reason = served.index("net")["1"]
    assert (state, served.factor("net")) == ("READY", 5)
    assert "reload failed" in reason


def test_a_name_is_never_a_path(serve, folder):
    save(multiplier(1), folder.parent / "outside.onnx")
    save(multiplier(1), folder / "sub" / "inner.onnx")
    save(multiplier(1), folder.parent / "1" / "model.onnx")
    served = serve()
    for name in ("../outside", str(folder.parent / "outside"), "sub/inner", "..", ".", ""):
        with pytest.raises(InferenceServerException, match="no model"):
            served.triton.load_model(name)


def one_node(op, *arguments, opset=20, **attributes):
    n = Net(opset)
    result = getattr(n, op)(n.input(ONES, ONES.shape), *arguments, **attributes)
    return n.model(*([result] if isinstance(result, str) else result))


def test_bad_models_are_listed_with_their_reasons(serve, folder):
    dangling, short = one_node("Neg"), multiplier(1)
    dangling.graph.node[0].input[0] = "nowhere"
    short.graph.initializer[0].dims[0] = 2**40
    bad = {
        "operator": (one_node("Det"), r"node 'det0' \(Det\): the operator is not supported"),
        "domain": (one_node("Relu", domain="com.example"), r"\(com.example.Relu\)"),
        "attribute": (one_node("Relu", slope=2.0), r"'relu0' \(Relu\): the attribute 'slope'"),
        "value": (one_node("Pad", [0] * 10, mode="mirror"), "'pad0'.*'mode' is mirror"),
        "kind": (one_node("Elu", alpha="big"), "'alpha' has the wrong type"),
        "cast": (one_node("Cast", to=TensorProto.STRING), "'cast0'.*'to'.*STRING"),
        "indices": (one_node("MaxPool", kernel_shape=[2] * 3, outputs=2), "output 1"),
        "old": (one_node("Relu", opset=9), "opset is 9"),
        "sizes": (one_node("Reshape", [5]), r"'reshape0'.*\[1,1,4,4,4\] cannot become \[5\]"),
        "dangling": (dangling, "reads 'nowhere'"),
        "short": (short, "initializer 'w0'"),
        "transpose": (multiplier(1), "built-in operator has this name"),
        "twice": (multiplier(1), "both .* remove one"),
    }
    for name, (model, _) in bad.items():
        save(model, folder / f"{name}.onnx")
    save(multiplier(1), folder / "twice" / "1" / "model.onnx")
    save(multiplier(7), folder / "good.onnx")
    unreadable = {
        "empty": (b"", "not an ONNX model"),
        "text": (b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX model"),
        "bytes": (multiplier(1).SerializeToString().replace(b"x0", b"\xff\xfe"), "not UTF-8"),
    }
    for name, (content, _) in unreadable.items():
        (folder / f"{name}.onnx").write_bytes(content)

    served = serve()
    reasons = {model.name: model.reason for model in served.client.models() if not model.ready}
    assert reasons.keys() == bad.keys() | unreadable.keys()
    for name, (_, pattern) in (bad | unreadable).items():
        assert re.search(pattern, reasons[name])
    assert served.factor("good") == 7
    assert served.client.transpose(np.ones((2, 3), np.uint8)).shape == (3, 2)


def with_side_file(location, **entries):
    model = multiplier(0)
    weights = model.graph.initializer[0]
    weights.ClearField("raw_data")
    weights.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weights.external_data.append(onnx.StringStringEntryProto(key=key, value=str(value)))
    return model


def test_side_files_are_read_only_from_the_models_folder(serve, folder):
    outside = folder.parent / "outside.bin"
    for path in (outside, folder / "data" / "inside.bin", folder.parent / "models2" / "near.bin"):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(np.float32([4, 9]).tobytes())
    (folder / "link.bin").symlink_to(outside)
    save(with_side_file("data/inside.bin", offset=4, length=4), folder / "good.onnx")
    bad = {
        "parent": (with_side_file("../outside.bin"), "outside the model's folder"),
        "sibling": (with_side_file("../models2/near.bin"), "outside the model's folder"),
        "absolute": (with_side_file(outside), "outside the model's folder"),
        "link": (with_side_file("link.bin"), "outside the model's folder"),
        "missing": (with_side_file("gone.bin"), "'gone.bin' is missing"),
        "directory": (with_side_file("data"), "'data' is missing"),
        "short": (with_side_file("data/inside.bin", offset=6), "cut short"),
        "negative": (with_side_file("data/inside.bin", offset=-4), "offset is '-4'"),
        "length": (with_side_file("data/inside.bin", length=8), "8 bytes .* needs 4"),
    }
    for name, (model, _) in bad.items():
        save(model, folder / f"{name}.onnx")
    served = serve()
    assert served.factor("good") == 9
    for name, (_, pattern) in bad.items():
        state, reason = served.index(name)["1"]
        assert state == "UNAVAILABLE" and re.search(pattern, reason), reason


def test_weights_beyond_the_memory_limit_are_refused(serve, folder):
    model = with_side_file("large.bin")
    model.graph.initializer[0].dims[0] = 2**28
    save(model, folder / "large.onnx")
    with (folder / "large.bin").open("wb") as sparse:
        sparse.truncate(2**30)
    assert "--memory-limit" in serve("--memory-limit", "256M").index("large")["1"][1]
