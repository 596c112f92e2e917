"""Dask frames, on local schedulers and on a cluster of two processes."""

import os

import dask
import dask.dataframe as dd
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import olsformula as ols
from olsformula.data import progress

FORMULA = "y ~ poly(x, 2) + z + g * h + size + factor(k)"


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.mark.parametrize("scheduler", ["synchronous", "threads"])
@pytest.mark.parametrize("partitions", [1, 20])
def test_local_scheduler_fit_matches_in_memory(scheduler, partitions, rows, assert_same):
    with dask.config.set(scheduler=scheduler):
        assert_same(ols.fit(FORMULA, dd.from_pandas(rows, partitions)), ols.fit(FORMULA, rows))


def test_empty_partitions_and_unknown_categories_match_in_memory(rows, assert_same):
    frame = dd.from_pandas(rows, 12).astype({"h": "category"})
    model = ols.fit("y ~ x + h", frame[frame.g == "a"])
    assert_same(model, ols.fit("y ~ x + h", rows[rows.g == "a"]))


def test_partition_error_raises_data_error(rows):
    with pytest.raises(ols.DataError, match=r"log\(z\) is infinite or undefined"):
        ols.fit("y ~ log(z)", dd.from_pandas(rows, 3))


@pytest.mark.parametrize("interval", [None, "prediction"])
def test_prediction_is_lazy(interval, rows):
    def record_partition(partition):
        computed.append(len(partition))
        return partition

    computed, data = [], rows.assign(w=rows.w + 1)
    model = ols.fit(FORMULA, data, weights="w")
    frame = dd.from_pandas(data, 4).map_partitions(record_partition, meta=data[:0])
    lazy = model.predict(frame[frame.g == "a"], interval=interval)
    assert not computed
    pd.testing.assert_frame_equal(
        pd.DataFrame(lazy.compute()),
        pd.DataFrame(model.predict(data[data.g == "a"], interval=interval)),
    )
    with pytest.raises(ols.DataError, match="no column 'x'"):
        model.predict(frame.drop(columns="x"))


@pytest.mark.parametrize(
    "options", [{}, {"cov_type": "HC3"}, {"cluster": "firm"}, {"cov_type": "DK", "time": "k"}]
)
def test_distributed_fit_matches_in_memory(options, client, rows, assert_same):
    model = ols.fit(FORMULA, dd.from_pandas(rows, 10), weights="w", **options)
    assert_same(model, ols.fit(FORMULA, rows, weights="w", **options))


def test_distributed_prediction_matches_in_memory(client, rows):
    model = ols.fit(FORMULA, frame := dd.from_pandas(rows, 3))
    pd.testing.assert_series_equal(model.predict(frame).compute(), model.predict(rows))


def test_rows_stay_on_workers(client, rows):
    def assert_on_worker(x, client_process=os.getpid()):  # noqa: B008
        assert os.getpid() != client_process
        return x

    model = ols.fit("y ~ f(x) + g", dd.from_pandas(rows, 4), env={"f": assert_on_worker})
    assert model.nobs == len(rows)


def test_distributed_fit_shows_progress(client, rows, monkeypatch, capsys):
    monkeypatch.setattr(progress, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_is_interactive", lambda: True)
    assert ols.fit("y ~ x", dd.from_pandas(rows, 4)).nobs == len(rows)
    assert "/4 " in capsys.readouterr().err


def test_fit_survives_worker_crash(client, rows, tmp_path, assert_same):
    def crash_once(x, marker=tmp_path / "died"):
        if last in x.to_numpy() and not marker.exists():
            marker.touch()
            os._exit(1)
        return x

    last = rows.x.iloc[-1]
    model = ols.fit("y ~ f(x) + g", dd.from_pandas(rows, 12), env={"f": crash_once})
    assert (tmp_path / "died").exists()
    assert_same(model, ols.fit("y ~ f(x) + g", rows, env={"f": lambda x: x}))
    client.wait_for_workers(2)
