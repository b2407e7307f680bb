"""Batching, limits, faults and stopping, in a real process with a tiny model. `scripted` has its special prompts."""

import base64
import contextlib
import signal
import socket
import time

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from onediff_sd.cli import main
from tests import transformer_pipelines
from tests.serve.common import EDITS, GENERATIONS, TINY, answer, distance, file_of, started, write_tiny_model

FLAGS = [*TINY, "--compile", "false", "--max_queue", 8, "--max_body_mb", 1, "--max_upload_pixels", 10**6]


@contextlib.contextmanager
def scripted_server(folder, *flags):
    write_tiny_model(folder)
    with started(folder, *FLAGS, *flags, module="tests.serve.scripted") as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("tiny")) as server:
        yield server


def batches(server):
    return server.log.with_name("batches").read_text().splitlines()


def queued(server, *bodies):
    """The connections of these requests, which wait behind one that holds the model until `release`."""
    server.log.with_name("batches").write_text("")
    server.log.with_name("hold").touch()
    connections = [server.send(GENERATIONS, {"prompt": "hold"})]
    server.wait_for(lambda: batches(server))
    for body in bodies:
        connections.append(server.send(GENERATIONS, body))
        server.wait_for(lambda: server.metric("onediff_queue_length") == len(connections))
        time.sleep(0.2)  # from being accepted to being queued, which the server does not show
    return connections


def release(server, connections):
    server.log.with_name("hold").unlink()
    return [answer(connection) for connection in connections]


def test_the_oldest_runs_next_with_those_that_fit_and_each_gets_its_own_image(server):
    ink = {"loras": [{"name": "ink"}]}
    bodies = [{"prompt": "a"}, {"prompt": "b", **ink}, {"prompt": "c", "n": 4}, {"prompt": "d", **ink}, {"prompt": "e"}]
    bodies = [body | {"seed": 10 * index} for index, body in enumerate(bodies)]
    _, *answers = release(server, queued(server, *bodies))
    assert batches(server) == ["hold", "a,c,c,c", "b,d", "c,e"]
    for body, together in zip(bodies, answers):
        for index, image in enumerate(together.images):
            (alone,) = server.generate(**body | {"n": 1, "seed": body["seed"] + index}).images
            assert distance(image, alone) <= 1
    assert distance(answers[1].images[0], server.generate("b", seed=10).images[0]) > 10


def test_a_request_whose_client_has_gone_is_dropped_also_in_mid_image(server):
    before = server.metric('onediff_requests_total{status="499"}')
    running, waiting, staying = queued(server, {"prompt": "gone"}, {"prompt": "stays"})
    waiting.close()
    server.wait_for(lambda: server.metric("onediff_queue_length") == 2)
    running.close()
    assert answer(staying).status == 200
    assert batches(server) == ["hold", "stays"]
    assert server.metric('onediff_requests_total{status="499"}') == before + 2


def test_a_full_queue_says_when_to_come_back(server):
    connections = queued(server, *[{"prompt": "a"}] * 7)
    refused = server.generate()
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert server.call("/health").status == 200
    assert [each.status for each in release(server, connections)] == [200] * 8


def test_a_fault_fails_its_own_request_alone_and_tells_no_secret(server):
    bodies = [
        {"prompt": "first", "seed": 1},
        {"prompt": "out of memory"},
        {"prompt": "a bug"},
        {"prompt": "z " * 3000},
        {"prompt": "a", "loras": [{"name": "foreign"}]},
        {"prompt": "a", "loras": [{"name": "cut"}]},
        {"prompt": "first", "seed": 1},
    ]
    (expected,) = server.generate("first", seed=1).images
    _, first, *failed, last = release(server, queued(server, *bodies))
    assert distance(first.images[0], expected) == distance(last.images[0], expected) == 0
    assert [each.status for each in failed] == [400, 500, 400, 400, 400]
    causes = ["ran out of memory", "server failed", "longer than", "foreign.safetensors does not fit", "read cut."]
    assert [cause for cause, each in zip(causes, failed) if cause not in each.text] == []
    told = server.log.read_text() + "".join(each.text for each in failed)
    assert "KeyError" in told
    assert [text for text in ("Traceback", "a bug", "z z", str(server.log.parent), "/tests/") if text in told] == []


def test_the_cuda_runtime_may_run_out_of_memory_too(server):
    failed = server.generate("CUDA error: out of memory")
    assert (failed.status, "ran out of memory" in failed.text) == (400, True)
    assert server.generate().status == 200


def test_nans_fail_their_request(server):
    weights = server.log.with_name("loras")
    save_file({key: 1e15 * x for key, x in load_file(weights / "ink.safetensors").items()}, weights / "nan.safetensors")
    (before,) = server.generate(seed=1).images
    failed = server.generate(loras=[{"name": "nan"}])
    assert (failed.status, "NaN" in failed.text) == (400, True)
    assert distance(server.generate(seed=1).images[0], before) == 0


def upload(image, kind="PNG", keep=None):
    return {"prompt": "a", "image": base64.b64encode(file_of(image, kind)[:keep]).decode()}


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (GENERATIONS, b"{", 400, "not valid JSON"),
        (GENERATIONS, b"\xff\x00\xfe", 400, "not valid JSON"),
        (GENERATIONS, b"[" * 100_000, 400, "not valid JSON"),
        (GENERATIONS, b"[" + b"[]," * 100_000 + b"[]]", 400, "100,000 commas"),
        (GENERATIONS, {"prompt": "a", "control_image": ["AAAA"] * 16}, 400, "there are 16 and 0"),  # before decoding
        (GENERATIONS, b"[]", 400, "a JSON object"),
        (GENERATIONS, b" " * (2**20 + 1), 413, "limit of 1 MiB"),
        (GENERATIONS, iter([b" " * 2**19] * 3), 413, "limit of 1 MiB"),
        (GENERATIONS, {"prompt": "a", "strength": 0.5}, 400, "strength needs image"),
        (GENERATIONS, {"prompt": "a", "width": 8}, 400, "under the minimum"),
        (GENERATIONS, {"prompt": "a", "\ud800": 1}, 400, "no field"),
        (EDITS, {"prompt": "a"}, 400, "image is required"),
        (EDITS, upload(Image.new("1", (1001, 1000))), 400, "1,000,000 pixels"),
        (EDITS, upload(Image.new("1", (64, 128))) | {"width": 4096}, 400, "4,194,304 pixels"),
        (EDITS, upload(Image.radial_gradient("L"), keep=500), 400, "not a whole PNG"),
        (EDITS, upload(Image.radial_gradient("L"), "TIFF"), 400, "not a whole PNG"),
        (GENERATIONS, None, 405, "Not Allowed"),
        ("/v1/chat/completions", {}, 404, "Not Found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_openais_error(server, path, body, status, cause):
    refused = server.call(path, body)
    assert refused.status == status
    assert refused.json["error"].keys() == {"message", "type", "param", "code"}
    assert cause in refused.json["error"]["message"]


@pytest.mark.parametrize("prompt", ["a", ""])
def test_a_form_as_curl_sends_it(server, prompt):
    image = Image.radial_gradient("L").resize((64, 64))
    fields = {"prompt": prompt.encode(), "seed": b"1", "size": b"", "loras": b'[{"name": "ink"}]'}
    parts = [(f'name="{name}"', value) for name, value in fields.items()]
    parts.append(('name="image"; filename="a.png"', file_of(image)))
    form = b"".join(
        f"--x\r\nContent-Disposition: form-data; {name}\r\n\r\n".encode() + x + b"\r\n" for name, x in parts
    )
    kind = {"Content-Type": "multipart/form-data; boundary=x"}
    (edited,) = server.call(EDITS, form + b"--x--\r\n", kind).images
    (expected,) = server.call(EDITS, upload(image) | {"prompt": prompt, "seed": 1, "loras": [{"name": "ink"}]}).images
    assert distance(edited, expected) == 0
    assert server.call(EDITS, b"no form", kind).status == 400


def test_without_a_key_a_web_page_cannot_call_it(server):
    body = {"prompt": "a"}
    assert server.call(GENERATIONS, body, {"Origin": "https://example.com"}).status == 403
    assert server.call(GENERATIONS, body, {"Host": "example.com"}).status == 403
    assert server.call(GENERATIONS, body, {"Host": "localhost:1", "Origin": "http://[::1]:2"}).status == 200


def test_the_end_of_a_prompt_that_fluxs_clip_cannot_read_stays_out_of_the_log(tmp_path):
    transformer_pipelines.flux().save_pretrained(tmp_path / "model")
    flags = ["--model", "model", "--bits", 16, "--compile", "false", "--steps", 1, "--width", 64, "--height", 64]
    with started(tmp_path, *flags) as server:
        server.wait_until_ready()
        assert server.generate("a " * 80 + "red star").status == 200
        assert "star" not in server.log.read_text()


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_sigterm_finishes_the_accepted_requests_and_a_batch_size_of_1_is_exact(tmp_path):
    with scripted_server(tmp_path, "--batch_size", 1) as server:
        alone = [server.generate("a", seed=seed).images[0] for seed in (1, 2, 3)]
        connections = queued(server, {"prompt": "a", "seed": 1, "n": 2}, {"prompt": "a", "seed": 3})
        server.process.send_signal(signal.SIGTERM)
        server.wait_for(lambda: refuses_connections(server))
        _, pair, single = release(server, connections)
        assert list(map(distance, pair.images + single.images, alone)) == [0, 0, 0]
        assert server.process.wait(60) == 0


def test_a_request_has_a_deadline_and_a_fatal_cuda_error_ends_the_server(tmp_path):
    with scripted_server(tmp_path, "--max_seconds", 3) as server:
        assert answer(*queued(server)).status == 504
        connections = queued(server, {"prompt": "a fatal error"}, {"prompt": "a", "steps": 2})
        assert [each.status for each in release(server, connections)] == [200, 503, 503]
        assert server.process.wait(60) == 1
        assert "error: The GPU failed" in server.log.read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "192.0.2.2"], "needs an API key: set ONEDIFF_API_KEY"),
        (["--lora_dir", "nowhere"], "no folder nowhere"),
        (["--steps", "101"], "over --max_steps"),
        (["--safety_checker"], "comes with no safety checker"),
        ([], "Cannot listen on port"),
    ],
)
def test_what_stops_it_from_starting(flags, cause, capsys, monkeypatch):
    monkeypatch.delenv("ONEDIFF_API_KEY", raising=False)
    monkeypatch.setattr("onediff_sd.cli.serve.keep_logs_private", lambda: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model", "demo", "--port", str(taken.getsockname()[1]), *flags]) == 1
    assert cause in capsys.readouterr().err
