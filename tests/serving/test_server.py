import json
import os
import select
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import dlrm
from dlrm.checkpoint import RunFolder
from dlrm.serving import limits
from tests.runs import clicks, command, run_here, train, wait_until

ROWS = clicks(40, seed=5).drop_columns("click").to_pylist()
TOKEN = {"Authorization": "Bearer secret"}


class Server:
    def __init__(self, process, link):
        self.process, self.link = process, link
        self.address = urlsplit(process.stdout.readline().strip()).netloc

    def connect(self):
        return closing(HTTPConnection(self.address, timeout=30))

    def call(self, path, body=None, headers=TOKEN):
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, (bytes.decode if path == "/metrics" else json.loads)(
                response.read()
            )

    def predict(self, rows):
        return self.call("/predict", json.dumps({"rows": rows}))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (name, labels))

    def point_at(self, run):
        self.link.with_name("next").symlink_to(run)
        self.link.with_name("next").replace(self.link)


@pytest.fixture(scope="module")
def server(trained, tmp_path_factory):
    """Every test leaves it serving `trained`, until the last stops it."""
    link = tmp_path_factory.mktemp("served") / "current"
    link.symlink_to(trained)
    environment = os.environ | {"DLRM_TOKEN": "secret"}
    arguments = command("serve", link, "--port=0")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield Server(process, link)
        finally:
            process.kill()


def begin_request(connection, length, start=b""):
    connection.request("POST", "/predict", start, TOKEN | {"Content-Length": str(length)})


def test_every_form_of_rows_is_answered_as_predict_does(server, trained):
    model, table = dlrm.load(trained), clicks(5)
    candidates = ROWS[0] | {"item": ["i1", "i2", "new"], "tags": [["a", "b"]]}
    by_index = json.loads(table.to_pandas().to_json())
    for rows in ROWS[0], ROWS, candidates, table.to_pydict(), by_index, []:
        assert server.predict(rows) == (200, {"probability": model.predict(rows).tolist()})


def test_bad_requests_say_what_is_wrong(server, log):
    assert server.predict(str(log))[0] == server.predict([str(log)])[0] == 400
    for body in "{", "[]", '{"rows": [], "top": 3}', '{"rows": {"a": "\\ud800"}}', "[" * 10_000:
        assert server.call("/predict", body)[0] == 400
    status, answer = server.predict([ROWS[0], ROWS[1] | {"price": "cheap"}])
    assert status == 422 and "row 2, column 'price'" in answer["error"]
    status, answer = server.predict({"user": "u1", "price": 1, "tags": ""})
    assert status == 422 and "no column 'item'" in answer["error"]
    with server.connect() as connection:
        begin_request(connection, limits.MAX_BODY_BYTES + 1)
        assert connection.getresponse().status == 413
    assert server.call("/predict", iter([b" " * (limits.MAX_BODY_BYTES + 1)]))[0] == 413


def test_only_a_bare_health_check_needs_no_token(server):
    for headers in {}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é"}:
        assert server.call("/predict", json.dumps({"rows": ROWS}), headers)[0] == 401
        assert server.call("/metrics", None, headers)[0] == 401
        assert server.call("/health", None, headers) == (200, {"status": "ok"})


def test_other_addresses_than_loopback_need_a_token(tmp_path, monkeypatch):
    monkeypatch.setenv("DLRM_TOKEN", " ")
    assert "set DLRM_TOKEN" in run_here("serve", tmp_path / "no run", "--host=0.0.0.0")


def test_metrics_count_requests_and_unknown_ids(server):
    names = "dlrm_ids_total", "dlrm_unknown_ids_total"

    def counts():
        requests = [server.metric("dlrm_requests_total", status=s) for s in ("200", "422")]
        ids = [server.metric(name, column=c) for c in ("user", "item") for name in names]
        return np.array([*requests, server.metric("dlrm_request_seconds_count"), *ids])

    before = counts()
    server.predict(ROWS[0] | {"item": ["i1", "new", "newer", None]})
    server.predict(ROWS[0] | {"price": "cheap"})
    after = counts()
    assert (after - before).tolist() == [1, 1, 2, 4, 0, 3, 2]
    assert server.metric("dlrm_unknown_id_share", column="item") == after[-1] / after[-2]


def test_a_full_queue_refuses_at_once_and_recovers(server):
    size = limits.MAX_BODY_BYTES
    with ExitStack() as stack:
        count = limits.MAX_QUEUED_BYTES // size + 1
        uploads = [stack.enter_context(server.connect()) for _ in range(count)]
        for connection in uploads:
            begin_request(connection, size, b" " * (size - 1))
        answered, _, _ = select.select([connection.sock for connection in uploads], [], [], 30)
        assert answered[0].recv(100).startswith(b"HTTP/1.1 429")
    wait_until(lambda: server.predict(ROWS[0])[0] == 200, 8)


def test_swaps_and_bad_neighbours_fail_no_request(server, trained, log, tmp_path):
    newer = train(log, tmp_path / "newer", seed=1).path
    damaged = shutil.copytree(trained, tmp_path / "damaged")
    weights = RunFolder(damaged).best().path / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    expected = np.array([dlrm.load(run).predict(ROWS) for run in (trained, newer)])
    done = threading.Event()

    def which_model(n):
        status, answer = server.predict(ROWS[n])
        assert status == 200
        (model,) = np.flatnonzero(abs(expected[:, n] - answer["probability"]) < 1e-6)
        return model

    def client(first):
        for n in range(first, 100_000):
            which_model(n % len(ROWS))
            assert n % 5 or server.predict(ROWS[0] | {"price": "cheap"})[0] == 422
            if done.is_set():
                return

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(client, n) for n in range(6)]
        try:
            server.point_at(newer)
            wait_until(lambda: which_model(0) == 1, 30)
            server.point_at(damaged)
            assert "checksum" in wait_until(lambda: server.call("/health")[1]["problem"], 30)
            assert which_model(0) == 1 and server.metric("dlrm_model_stale") == 1
            server.point_at(trained)
            wait_until(lambda: server.call("/health")[1]["problem"] is None, 30)
            assert which_model(0) == 0 and server.metric("dlrm_model_swaps_total") == 2
        finally:
            done.set()
    for each in clients:
        each.result()
    answered = server.metric("dlrm_requests_total", status="200")
    assert server.metric("dlrm_batch_rows_count") < answered - 10  # Some shared a batch.


def test_sigterm_finishes_what_is_in_flight(server):
    def is_refusing():
        try:
            server.call("/health")
        except ConnectionError:
            return True

    body = json.dumps({"rows": ROWS}).encode()
    with server.connect() as connection:
        begin_request(connection, len(body), body[:10])
        server.call("/health")
        server.process.send_signal(signal.SIGTERM)
        wait_until(is_refusing, 8)
        connection.send(body[10:])
        assert len(json.load(connection.getresponse())["probability"]) == len(ROWS)
    assert server.process.wait(30) == 0
