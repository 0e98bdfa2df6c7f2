"""Several labels, and regression."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn import metrics
from torch.nn import functional

import dlrm
from dlrm import DlrmError
from dlrm.batch import InputShape, TableShape
from dlrm.config import load_config
from dlrm.data import prepare
from dlrm.inference.export import export_run
from dlrm.model import Model
from dlrm.model.experts import Experts
from dlrm.model.losses import TaskLosses
from dlrm.serving.limits import read_query
from dlrm.serving.monitoring import Monitor
from dlrm.serving.scoring import score_together
from dlrm.serving.watcher import ModelWatcher
from dlrm.tasks import Task
from tests.inference.test_export import onnx_inputs
from tests.runs import SMALL, assert_same_state, clicks, logged, run_here

FEATURES = ["user", "item", "price", "tags"]
LABELS = {"label": ["click", "buy"], "regression": ["spend", "share", "change"]}
COLUMNS = ["probability_click", "probability_buy"] + [
    f"prediction_{name}" for name in LABELS["regression"]
]
SETTINGS = SMALL | {"model.top": [12, 8], "data.statistics": [["user"], ["user", "item"]]}


def outcomes(rows=600, seed=0):
    """Beside the click, which the user decides, labels that the item decides."""
    random, log = np.random.default_rng([seed, 1]), clicks(rows, seed).to_pandas()
    good = log.item.str[1:].astype(int) % 2
    return log.assign(
        buy=(0.1 + 0.7 * good > random.random(rows)).astype(float).where(log.click == 1),
        spend=random.lognormal(7 + 2 * good, 1.2) * (random.random(rows) < 0.7),
        share=random.beta(1 + 4 * good, 3),
        change=random.normal(300 * good - 1000, 100),
    )


def train(log, out, settings=(), **flags):
    flags = (LABELS if not flags.keys() & LABELS.keys() else {}) | flags
    return dlrm.train(train=log, out=out, features=FEATURES, set=SETTINGS | dict(settings), **flags)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {
        "data.user": "user",
        "training.batch_size": 128,
        "model.members": 2,
        "model.experts": 2,
    }
    return train(outcomes(12_000), tmp_path_factory.mktemp("labels") / "run", settings)


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    outcomes(2000, 1).to_csv(path := tmp_path_factory.mktemp("labels") / "later.csv", index=False)
    return path


def test_each_head_predicts_its_labels_mean_among_the_rows_that_have_it(run, later):
    model, rows = dlrm.load(run), pd.read_csv(later)
    kinds = [task.kind for task in model.encoder.tasks]
    assert kinds == ["binary", "binary", "amount", "rate", "real"]
    predicted = pd.DataFrame(model.predict(rows[FEATURES]))
    bad, good = (own for _, own in predicted.groupby(rows.item.str[1:].astype(int) % 2))
    spend = 0.7 * np.exp(7 + 1.2**2 / 2)
    expected = {"buy": (0.1, 0.8), "spend": (spend, spend * np.e**2), "share": (1 / 4, 5 / 8)}
    for name, means in expected.items():
        assert (bad[name].mean(), good[name].mean()) == pytest.approx(means, rel=0.25), name
    assert (bad.change.mean(), good.change.mean()) == pytest.approx((-1000, -700), abs=15)
    assert metrics.roc_auc_score(rows.click, predicted.click) > 0.8


def test_metrics_are_scikit_learns_on_the_rows_that_have_the_label(run, later, capsys):
    assert run_here("evaluate", run.path, later, "--json", "--by", "item", "--user", "user") == 0
    found, rows = json.loads(capsys.readouterr().out), pd.read_csv(later)
    predicted, known = dlrm.load(run).predict(later), rows.buy.notna()
    assert (
        list(found)
        == list(predicted)
        == list(run.metrics)
        == [*LABELS["label"], *LABELS["regression"]]
    )
    buy = rows.buy[known], predicted["buy"][known]
    assert found["buy"]["rows"] == known.sum()
    assert found["buy"]["auc"] == pytest.approx(metrics.roc_auc_score(*buy), abs=1e-4)
    assert found["buy"]["log_loss"] == pytest.approx(metrics.log_loss(*buy), abs=1e-5)
    for name in LABELS["regression"]:
        for own, chosen in (found[name], rows.index), (found[name]["by"]["i3"], rows.item == "i3"):
            pair = rows[name][chosen], predicted[name][chosen]
            assert [own[key] for key in ("rmse", "mae", "r2", "calibration")] == pytest.approx(
                [
                    metrics.root_mean_squared_error(*pair),
                    metrics.mean_absolute_error(*pair),
                    metrics.r2_score(*pair),
                    pair[1].mean() / pair[0].mean(),
                ],
                rel=1e-4,
                abs=1e-5,
            )
    assert found["buy"]["user_auc"] > 0.75 and run.metrics["buy"]["user_auc"] > 0.75
    best = min(logged(run, "valid"), key=lambda line: line["loss"])
    assert (best["step"], best["labels"]) == (run.best_step, run.metrics)


def test_files_the_server_and_onnx_give_what_predict_does(run, later, tmp_path):
    model, rows = dlrm.load(run), pd.read_csv(later)[FEATURES].fillna("")
    expected = pd.DataFrame(dict(zip(COLUMNS, model.predict(rows).values(), strict=True)))

    def check(found, count):
        assert list(found) == COLUMNS
        np.testing.assert_allclose(pd.DataFrame(found), expected[:count], rtol=1e-4)

    for _ in range(2):  # The second replaces the first.
        assert run_here("predict", run.path, later, "--out", tmp_path / "scores.csv") == 0
    check(pd.read_csv(tmp_path / "scores.csv"), len(rows))
    rows[:0].to_csv(tmp_path / "none.csv", index=False)
    assert (
        run_here("predict", run.path, tmp_path / "none.csv", "--out", tmp_path / "s.parquet") == 0
    )
    assert dict(pd.read_parquet(tmp_path / "s.parquet").dtypes) == dict.fromkeys(COLUMNS, "float32")

    watcher, some = ModelWatcher(run.path, {}), rows[:3].to_dict("records")
    queries = [read_query(json.dumps({"rows": own}).encode()) for own in (some, some[0])]
    three, one = score_together(watcher.predictor, queries, Monitor(watcher))
    check(three, 3)
    check(one, 1)

    export_run(run.path, tmp_path / "export")
    session = onnxruntime.InferenceSession(tmp_path / "export/model.onnx")
    names = [output.name for output in session.get_outputs()]
    check(dict(zip(names, session.run(None, onnx_inputs(model, rows)), strict=True)), len(rows))


@pytest.mark.parametrize(
    ("label", "metric", "column"),
    [(None, "auc", "user"), ("buy", "auc", "item"), ("spend", "rmse", "item")],
)
def test_explain_finds_each_labels_own_column(run, later, capsys, label, metric, column):
    flags = ["--label", label] if label else []
    assert run_here("explain", run.path, later, "--json", "--repeats", 2, *flags) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["metric"], found["features"][0]["name"]) == (metric, column)


def test_memory_and_bench_know_the_heads(run, capsys, caplog):
    assert run_here("memory", run.path) == 0
    assert "top/heads/4/fc2" in capsys.readouterr().out
    assert run_here("bench", run.path, "--seconds", 0.01, "--json") == 0
    assert "predict" in capsys.readouterr().out
    assert run_here("bench", run.path, "--seconds", 0.01, "--against", "pytorch") == 0
    assert "pytorch is left out: it has no regression" in caplog.text


def test_a_resume_is_exact_and_any_devices_agree(tmp_path):
    """The last batch has one row, so some shares are empty."""
    (log := outcomes(107).assign(weight=np.arange(107) % 3)).to_csv(
        tmp_path / "log.csv", index=False
    )
    settings = {"model.experts": 3, "model.dropout": 0.2, "optimizer.name": "sgd"}
    settings |= {"data.weight": "weight", "data.user": "user", "tables.shard_above_rows": 10}
    settings |= {"training.epochs": None, "data.valid_fraction": 10 / len(log)}
    unbroken = train(tmp_path / "log.csv", tmp_path / "unbroken", settings, max_steps=12)
    for steps in 5, 12:
        continued = train(tmp_path / "log.csv", tmp_path / "continued", settings, max_steps=steps)
    assert_same_state(continued, unbroken)
    for placement, steps in ("sharded", 6), ("replicated", 12):
        placed = settings | {"tables.placement": placement}
        moved = train(tmp_path / "log.csv", tmp_path / "moved", placed, max_steps=steps, devices=2)
    assert_same_state(moved, unbroken, 1e-4)
    ours, theirs = (logged(each, "valid")[-1]["labels"] for each in (moved, unbroken))
    for key in "loss", "rows", "calibration":
        assert [own[key] or 0 for own in ours.values()] == pytest.approx(
            [own[key] or 0 for own in theirs.values()], rel=1e-3
        )


def test_a_new_day_keeps_the_labels_and_their_units(run, later, tmp_path):
    day = outcomes(600, 2)
    new = dlrm.train(train=day, init_from=run, out=tmp_path / "new", max_steps=2)
    before, after = dlrm.load(run), dlrm.load(new)
    assert after.encoder.tasks[3:] == before.encoder.tasks[3:]
    for name in LABELS["regression"]:
        ours, theirs = (model.evaluate(later)[name]["rmse"] for model in (after, before))
        assert ours == pytest.approx(theirs, rel=0.05)
    with pytest.raises(DlrmError, match=r"'share' goes from .* predicts from 0 to 1"):
        dlrm.train(train=day.assign(share=day.share * 100), init_from=run, out=tmp_path / "a")
    with pytest.raises(DlrmError, match=r"data\.label is"):
        dlrm.train(train=day, label=["buy", "click"], init_from=run, out=tmp_path / "b")


def test_a_lone_regression_trains_from_a_store_and_gives_prediction(later, tmp_path, capsys):
    flags = "--regression", "spend", "--features", "item"
    assert run_here("prepare", "--train", later, *flags, "--out", tmp_path / "store") == 0
    assert run_here("train", "--train", tmp_path / "store", "--out", tmp_path / "run") == 0
    assert "valid_rmse" in capsys.readouterr().out
    assert run_here("predict", tmp_path / "run", later, "--out", tmp_path / "scores.csv") == 0
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert list(scores) == ["prediction"]
    assert scores.prediction.mean() == pytest.approx(pd.read_csv(later).spend.mean(), rel=0.05)
    assert "regression does not have" in run_here(
        "evaluate", tmp_path / "run", later, "--user=user"
    )


def test_statistics_count_each_label_where_it_is_known(tmp_path):
    (log := outcomes()).to_csv(tmp_path / "log.csv", index=False)
    data = {"train": tmp_path / "log.csv", "label": ["click", "buy"], "features": ["item"]}
    config = load_config(None, {"data": data | {"statistics": [["item"]]}})
    store = prepare(config, tmp_path / "store")
    counts = store.final_encoder.statistics.counts.to_table().to_pandas().drop(columns="key")
    expected = log.groupby("item")[["click", "buy"]].agg(["count", "sum"])
    assert sorted(counts.to_numpy().tolist()) == sorted(expected.to_numpy().tolist())


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({}, {"data.label": "buy"}, "is a missing label"),
        ({}, {"data.label": "share"}, "use --regression"),
        ({"spend": "much"}, {"data.regression": "spend"}, "'much' is not a number"),
        ({"spend": np.inf}, {"data.regression": "spend"}, "too large"),
        ({"spend": 3}, {"data.regression": "spend"}, "'spend' is 3 in every"),
        ({"buy": None}, {"data.label": ["click", "buy"]}, "'buy' is missing in every"),
        ({"buy": 0}, {"data.label": ["click", "buy"]}, "no positives .* 'buy'"),
        ({}, {"data.label": "click", "data.regression": "click"}, "more than one role"),
        ({}, {"data.regression": "spend", "data.negative_rate": 0.5}, "needs one binary"),
        ({}, {"data.regression": "spend", "training.stop_on": "auc"}, "needs a binary"),
        ({}, {"data.regression": "spend", "model.loss": "mse"}, "has no effect"),
        ({}, {"data.label": "click", "model.experts": 2}, "has no effect with one label"),
        ({}, {"data.label": ["click", "buy"], "model.label_weights": {"x": 2}}, "names 'x'"),
    ],
)
def test_what_cannot_be_learned_is_refused(tmp_path, changes, settings, message):
    with pytest.raises(DlrmError, match=message):
        dlrm.train(
            train=outcomes().assign(**changes), features=["item"], out=tmp_path, set=settings
        )


def test_a_column_that_gives_any_label_away_is_refused(tmp_path):
    log = outcomes()
    paid = log[["item", "click", "buy"]].assign(paid=np.where(log.click, log.buy, log.index % 2))
    with pytest.raises(DlrmError, match="'buy' is given away by paid:"):
        dlrm.train(train=paid, label=["click", "buy"], out=tmp_path / "a")
    cents = log[["price", "spend"]].assign(cents=log.spend * 100, hint=log.spend + log.price * 300)
    with pytest.raises(DlrmError, match="'spend' is given away by cents:"):
        dlrm.train(train=cents, regression="spend", out=tmp_path / "b")


def test_the_losses_have_the_gradients_of_torchs_own():
    tasks = [
        Task("a"),
        Task("b", "rate"),
        Task("c", "amount", 50, 100, 1e9),
        Task("d", "real", 7, 2),
    ]
    logits = torch.linspace(-2, 2, 12).view(3, 4).requires_grad_()
    labels = torch.tensor([[1, 0.2, 0, -3], [0, 0.9, 700, 8], [torch.nan] * 4])
    (found,) = torch.autograd.grad(TaskLosses(tasks, {"b": 3})(logits, labels).sum(), logits)
    (a, b, c, d), (ya, yb, yc, yd) = logits[:2].T, labels[:2].T
    expected = (
        functional.binary_cross_entropy_with_logits(a, ya, reduction="sum")
        + functional.binary_cross_entropy_with_logits(b, yb, reduction="sum") * 3
        + functional.poisson_nll_loss(c, yc / 50, reduction="sum") / 4
        + functional.mse_loss(d, (yd - 7) / 2, reduction="sum") / 4
    )
    torch.testing.assert_close(found, torch.autograd.grad(expected, logits)[0])


def test_the_experts_match_plain_torch_in_outputs_and_gradients():
    torch.manual_seed(0)
    heads, x = Experts([7, 5, 4], 2, 3, 0), torch.randn(9, 7, requires_grad=True)

    def linear(layer, x):
        return functional.linear(x, layer.weight, layer.bias)

    shared, logits = linear(heads.shared, x).relu().split(5, 1), []
    for number, head in enumerate(heads.heads):
        gates = linear(heads.gates, x).chunk(2, 1)[number]
        mixed = sum(g[:, None] * e for g, e in zip(gates.softmax(1).T, shared, strict=True))
        logits.append(linear(head.fc2, linear(head.fc1, mixed).relu()))
    ours, theirs = (
        (y, torch.autograd.grad(y.square().sum(), [x, *heads.parameters()]))
        for y in (heads(x), torch.cat(logits, 1))
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("experts", [1, 2])
def test_each_logit_starts_at_its_labels_mean(experts):
    tasks = [Task("a", mean=0.1), Task("b", "rate", 0.7), Task("c", "amount", 50, 100, 1e4)]
    shape = InputShape(1, (TableShape("t", 3),))
    state = Model(
        shape, load_config(None, {"model.top": [4], "model.experts": experts}), tasks=tasks
    ).network_state()
    last = [f"top/heads/{n}/fc1/bias" for n in range(3)] if experts > 1 else ["top/fc2/bias"]
    biases = torch.cat([state[name].detach() for name in last])
    starts = [float(task.predict(bias)) for task, bias in zip(tasks, biases, strict=True)]
    assert starts == pytest.approx([0.1, 0.7, 50])


def test_files_without_a_header_train_and_score_without_their_labels(tmp_path):
    log = outcomes()
    log.to_csv(tmp_path / "log.csv", header=False, index=False)
    log[FEATURES].to_csv(tmp_path / "rows.csv", header=False, index=False)
    run = train(tmp_path / "log.csv", tmp_path / "run", {"data.columns": list(log)}, max_steps=2)
    found, expected = (dlrm.load(run).predict(rows) for rows in (tmp_path / "rows.csv", log))
    np.testing.assert_allclose(found["spend"], expected["spend"], rtol=1e-5)


def test_a_long_logs_amounts_end_near_the_level_of_its_latest_rows(tmp_path):
    random, rows = np.random.default_rng(0), 60_000
    spend = random.exponential(np.where(np.arange(rows) < 0.9 * rows, 100, 200))
    log = pd.DataFrame({"price": random.random(rows), "spend": spend})
    idle = SMALL | {"optimizer.lr": 1e-9, "data.holdout": "tail"}
    run = dlrm.train(train=log, regression="spend", out=tmp_path, max_steps=2, set=idle)
    assert 170 < dlrm.load(run).predict(log).mean() < 195
