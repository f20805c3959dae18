"""Model directories as Triton and KServe leave them."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import cuboid
from onnx_graphs import Net
from test_model_repository import ONES, folder, multiplier, save, serve, with_side_file

__all__ = ["folder", "serve"]


def versions(model, config, numbers=(1, 2, 3)):
    for number in numbers:
        save(multiplier(int(number)), model / str(number) / "model.onnx")
    (model / "config.pbtxt").write_text(config)


def test_version_policy(serve, folder):
    policies = {
        "pinned": ("version_policy: { specific: { versions: [2] } }", [2]),
        "pair": ("version_policy { specific { versions: 1 versions: 2 } }  # why", [1, 2]),
        "latest": ("version_policy: { latest: { num_versions: 2}}", [2, 3]),
        "all": ("version_policy: { all: {}}", [1, 2, 3]),
        "commented": ("# version_policy: { specific: { versions: [2] } }", [1, 2, 3]),
    }
    for name, (config, _) in policies.items():
        versions(folder / name, config)
    served = serve()
    for name, (_, numbers) in policies.items():
        assert served.factor(name) == numbers[-1]
        assert served.triton.get_model_metadata(name).versions == list(map(str, numbers))
    assert "version_policy" in served.index("pinned")["3"][1]
    with pytest.raises(cuboid.NotFound, match="no version '3'"):
        served.factor("pinned", version=3)

    versions(folder / "all", "version_policy { specific { versions: [1] } }")
    served.client.load_model("all")
    assert served.factor("all") == 1
    versions(folder / "all", "version_policy { specific { versions: [7] } }")
    with pytest.raises(cuboid.InvalidArgument, match="all/7/model.onnx"):
        served.client.load_model("all")
    assert served.factor("all") == 1


def test_what_would_change_an_answer_is_refused_by_name(serve, folder):
    configs = {
        "reshape": 'input [{name: "x0" dims: [64] reshape: {shape: [1, 4, 4, 4]}}]',
        "allow_ragged_batch": 'input [{name: "x0" allow_ragged_batch: true}]',
        "sequence_batching": 'sequence_batching { state [{input_name: "x0" dims: [-1]}] }',
        "ensemble_scheduling": 'ensemble_scheduling { step [{model_name: "a"}] }',
        "model_repository_agents": 'model_repository_agents { agents [{name: "decrypt"}] }',
        "python": 'backend: "python"',
        "decoupled": "model_transaction_policy { decoupled: True }",
        "version_polcy": "version_polcy { specific { versions: [1] } }",
        "version": "version_policy { specific { version: 1 } }",
        "num_versions": "version_policy { latest {} }",
        "default_model_filename": 'default_model_filename: "../../other.onnx"',
        "line 2": 'name: "x"\n}',
    }
    for index, config in enumerate(configs.values()):
        versions(folder / f"m{index}", config, [1])
    served = serve()
    for index, word in enumerate(configs):
        state, reason = served.index(f"m{index}")["1"]
        assert state == "UNAVAILABLE" and re.search(f"config.pbtxt.*{word}", reason), reason


def every_field(message):
    """Text that sets each field of one of Triton's messages, with lists in brackets."""
    for field in message.fields:
        if field.message_type:
            inner = "{" + " ".join(every_field(field.message_type)) + "}"
            yield f"{field.name} [{inner}]" if field.is_repeated else f"{field.name} {inner}"
        elif field.enum_type:
            yield f"{field.name}: {field.enum_type.values[-1].name}"
        else:
            yield f"{field.name}: " + ('"a"' if field.type == field.TYPE_STRING else "1")


def test_every_field_of_tritons_own_schema_is_known(serve, folder):
    fields = model_config_pb2.ModelConfig.DESCRIPTOR.fields
    for field, text in zip(fields, every_field(model_config_pb2.ModelConfig.DESCRIPTOR)):
        versions(folder / field.name, text, [1])
    usual = """name: "usual" platform: "onnxruntime_onnx" max_batch_size: 8
        input [{name: "x0" data_type: TYPE_FP32 format: FORMAT_NONE dims: [1, -1, -1, -1]}]
        output [{name: "y" data_type: TYPE_FP32 dims: [1, -1, -1, -1] label_filename: "l.txt"}]
        dynamic_batching { preferred_batch_size: [4, 8] max_queue_delay_microseconds: 100 }
        instance_group [{count: 2 kind: KIND_GPU gpus: [0]}]
        parameters { key: "intra_op_thread_count" value: { string_value: "0" } }"""
    text_format.Parse(usual, model_config_pb2.ModelConfig())
    versions(folder / "usual", usual)
    served = serve()
    assert served.factor("usual") == 3
    # The text sets each alternative of version_policy, which no parser takes.
    for name in {field.name for field in fields} - {"version_policy", "default_model_filename"}:
        state, reason = served.index(name)["1"]
        assert state == "READY" or "is not supported" in reason, reason


def test_default_model_filename(serve, folder):
    versions(folder / "net", 'default_model_filename: "tuned.onnx"', [1])
    save(multiplier(8), folder / "net" / "1" / "tuned.onnx")
    assert serve().factor("net") == 8


def test_a_folder_named_model_onnx(serve, folder):
    for inner in (folder / "a" / "3" / "model.onnx", folder / "b" / "model.onnx"):
        save(with_side_file("weights.bin"), inner / "model.onnx")
        (inner / "weights.bin").write_bytes(np.float32(6).tobytes())
    served = serve()
    assert (served.factor("a", version=3), served.factor("b")) == (6, 6)


def test_side_files_behind_links(serve, folder):
    store = folder.parent / "volume"
    save(with_side_file("weights.bin"), store / "model.onnx")
    for path in (store / "weights.bin", folder.parent / "elsewhere.bin"):
        path.write_bytes(np.float32(6).tobytes())
    for name, target in {"net": store / "weights.bin", "astray": path}.items():
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "1" / "model.onnx").symlink_to(store / "model.onnx")
        (folder / name / "1" / "weights.bin").symlink_to(target)
    served = serve()
    assert served.factor("net") == 6
    assert "outside the model's folder" in served.index("astray")["1"][1]


def test_a_version_with_a_leading_zero_never_outranks_tritons_choice(serve, folder):
    versions(folder / "mixed", "", ["1", "02"])
    versions(folder / "padded", "", ["01", "02"])
    served = serve()
    assert (served.factor("mixed"), served.factor("padded")) == (1, 2)
    assert re.search("mixed/02/model.onnx.*leading zeros", served.index("mixed")[""][1])


def test_sequence_parameters_are_accepted(serve, folder):
    save(multiplier(2), folder / "net.onnx")
    sequence = {"sequence_id": 5, "sequence_start": True, "sequence_end": False}
    assert (serve().client.run("net", ONES, **sequence) == 2).all()


def test_slow_loads_do_not_block_the_listing(serve, folder):
    served = serve()
    n = Net()
    # With fixed shapes, constants are evaluated at load. This one takes a good while.
    blurred = n.Conv(n.ConstantOfShape([1, 1, 80, 80, 80]), n.normal(1, 1, 29, 29, 29))
    save(n.model(n.Add(n.input(ONES, ONES.shape), n.ReduceSum(blurred))), folder / "slow.onnx")
    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(served.client.load_model, "slow") for _ in range(2)]
        states = []
        while not all(load.done() for load in loads):
            states.append(served.index("slow")["1"][0])
    # A listing that waited for the load would see this only in the moment before it began.
    assert states.count("UNAVAILABLE") >= 10
    assert [load.result() for load in loads] == [None, None]
