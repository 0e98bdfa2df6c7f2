"""Input and scores on S3, against a mock server on loopback."""

import io

import boto3
import numpy as np
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer

import dlrm
from tests.runs import assert_same_state, run_here, train


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in {
        "AWS_ENDPOINT_URL_S3": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    yield boto3.resource("s3").create_bucket(Bucket="logs")
    server.stop()


def test_a_log_on_s3_trains_and_its_scores_go_there(bucket, log, trained, tmp_path):
    header, *lines = log.read_text().splitlines(keepends=True)
    for day, part in (2, lines[:250]), (10, lines[250:]):
        bucket.put_object(Key=f"days/day_{day}.csv", Body="".join([header, *part]))
    bucket.put_object(Key="days/_SUCCESS", Body=b"")
    assert_same_state(train("s3://logs/days/", tmp_path, epochs=6), trained)

    for _ in range(2):
        assert run_here("predict", trained, "s3://logs/days/*", "--out", "s3://logs/p.parquet") == 0
    scores = pq.read_table(io.BytesIO(bucket.Object("p.parquet").get()["Body"].read()))
    np.testing.assert_allclose(scores["probability"], dlrm.load(trained).predict(log), atol=1e-6)

    assert "no file of scores" in run_here(
        "predict", trained, log, "--out", "s3://logs/days/day_2.csv"
    )
    assert "no file at" in run_here("evaluate", trained, "s3://logs/day?.csv")
    bucket.put_object(Key="bad.csv", Body=header + "u1,i1,cheap,a,0\n")
    assert "cheap" in run_here("predict", trained, "s3://logs/bad.csv", "--out", "s3://logs/b.csv")
    assert not list(bucket.objects.filter(Prefix="b.csv"))
