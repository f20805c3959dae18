"""`cuboid` under limits, full disks, variables and proxies, and the image's entry point."""

import socket
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

from command_line import CommandLine

RUN = ("run", "transpose", "x.npy", "-o", "y.npy")
LOAD = ("load", "transpose", "--shape", "4,4", "--warmup", 0, "--duration", 0.3)


@pytest.fixture
def cli(bin_dir, tmp_path, server):
    cli = CommandLine(bin_dir, tmp_path, server.address)
    cli.save("x.npy", np.ones((2, 3, 4), "f4"))
    return cli


@pytest.mark.parametrize("words", [RUN, LOAD, ["models"], ["health"], ["--help"], ["--version"]])
def test_output_that_cannot_be_written_is_a_failure(cli, words):
    for redirection in (">/dev/full", ">&-"):
        process = cli.start(*words, under=["sh", "-c", f'exec "$@" {redirection}', "sh"])
        errors = process.communicate()[1]
        assert process.returncode == 1 and "cannot write the standard output" in errors, errors


@pytest.mark.parametrize(
    "words", [RUN, (*LOAD, "--json", "r.json"), (*LOAD, "--report", "r.html"), ["models"]]
)
def test_a_file_size_limit_is_a_failure_and_no_signal(cli, words, tmp_path_factory):
    with (tmp_path_factory.mktemp("log") / "stdout").open("w") as log:
        error = cli.error(*words, stdout=log, under=["prlimit", "--fsize=0"], statuses=[1])
    assert "File too large" in error


@pytest.mark.parametrize(("name", "value"), [("CUBOID_TLS", "maybe"), ("CUBOID_SERVER", "nowhere")])
def test_an_invalid_variable_is_refused_by_name(cli, name, value):
    cli.env[name] = value
    error = cli.error("models", statuses=[2])
    assert name in error and value in error


def test_a_flag_overrides_its_variable(cli, server):
    cli.env |= {"CUBOID_SERVER": "nowhere", "CUBOID_TLS": "off"}
    assert cli("health", "--server", server.address) == "serving\n"


@pytest.fixture
def proxy():
    """A proxy on loopback that turns everyone away. Gives its URL and the requests that it got."""
    requests = []

    def refuse():
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                return
            with connection:
                requests.append(connection.recv(4096))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", requests
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "LocalHost", "0.0.0.0"])
def test_loopback_calls_ignore_the_proxy(cli, server, proxy, host):
    url, requests = proxy
    cli.env |= {"grpc_proxy": url, "https_proxy": url, "no_proxy": "", "no_grpc_proxy": ""}
    assert cli("health", "--server", f"{host}:{server.port}") == "serving\n"
    assert not requests


def test_other_calls_follow_the_proxy(cli, proxy):
    url, requests = proxy
    cli.env |= {"grpc_proxy": url, "no_proxy": "", "no_grpc_proxy": ""}
    cli.error("health", "--server", "127.cuboid.test:8001", "--retries", 0)
    assert requests[0].startswith(b"CONNECT 127.cuboid.test:8001 ")


@pytest.mark.parametrize(
    ("words", "program"), [(["--version"], "cuboid-server"), (["cuboid", "--version"], "cuboid")]
)
def test_the_images_entry_point_takes_flags_or_a_command(bin_dir, words, program):
    entrypoint = Path(__file__).resolve().parents[2] / "deploy" / "entrypoint"
    output = subprocess.check_output([entrypoint, *words], env={"PATH": str(bin_dir)}, text=True)
    assert output.split()[0] == program
