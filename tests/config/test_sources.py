import pytest

from dlrm import DlrmError
from dlrm.config import Normal, dump_config, load_config, load_settings, parse_assignments
from tests.runs import ROOT


def test_flags_beat_assignments_which_beat_the_file(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("seed: 1\noptimizer: {lr: 1e-3}\ntraining: {epochs: 3, max_steps: 4}")
    assignments = parse_assignments(["seed=2", "training.epochs=5", "tables.init={std: 0.5}"])
    config = load_settings(path, assignments, seed=7, max_steps=None)
    assert (config.seed, config.training.epochs, config.training.max_steps) == (7, 5, 4)
    assert (config.optimizer.lr, config.tables.init) == (0.001, Normal(std=0.5))


def test_a_role_flag_moves_only_the_columns_that_it_names():
    base = load_config(None, {"data.numeric": ["age", "zip"], "data.categorical": ["user"]})
    data = load_settings(base, {}, categorical=["zip"]).data
    assert (data.numeric, data.categorical) == (["age"], ["user", "zip"])


def test_column_names_stay_text_through_a_saved_config(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("data: {label: no, categorical: [007, 1.50, on, 2020-01-01, 'null', é]}")
    config = load_config(path)
    assert config.data.label == "no"
    assert config.data.categorical == ["007", "1.50", "on", "2020-01-01", "null", "é"]
    path.write_text(dump_config(config))
    assert load_config(path).flatten() == config.flatten()


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("optimizer.rl=1", "nearest is optimizer.lr"),
        ("batch_size=1", "nearest is training.batch_size"),
        ("optimizer.lr=-1", "optimizer.lr: .*greater than 0"),
        ("optimizer.lr=nan", "optimizer.lr: .*finite"),
        ("optimizer=sgd", "optimizer is a section"),
        ("model.cross_rank=8", "needs model.interaction=cross"),
        ("model.top=[1, ", "not valid YAML"),
        ("optimizer={lr: 1, lr: 2}", "lr is given twice"),
        ("optimizer.decay_start=5", "needs decay_steps"),
        ("tables.init={std:1}", "spaces included"),
        ("seed", "section.key=value"),
    ],
)
def test_a_mistake_is_named(assignment, message):
    with pytest.raises(DlrmError, match=message):
        load_config(None, parse_assignments([assignment]))


@pytest.mark.parametrize("name", ["criteo-kaggle", "criteo-terabyte", "mlperf", "mlperf-dcnv2"])
def test_the_reference_recipes_keep_the_references_maths(name):
    config = load_config(ROOT / "configs" / f"{name}.yaml")
    data, model, optimizer = config.data, config.model, config.optimizer
    assert (data.min_count, data.numeric_buckets, data.numeric_transform) == (1, 0, "criteo")
    assert (model.init, config.tables.init, config.tables.pooling) == ("dlrm", "dlrm", "sum")
    assert not (model.first_order or optimizer.average or optimizer.table_prior)
    assert model.dropout == optimizer.weight_decay == optimizer.table_weight_decay == 0


def test_a_networks_options_keep_their_types_through_flags_and_a_saved_config(tmp_path):
    texts = ["model.options={sizes: [64, 32], rate: 1e-5, code: '7', act: relu}"]
    config = load_config(None, parse_assignments([*texts, "model.options.bias=false"]))
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    expected = {"sizes": [64, 32], "rate": 1e-5, "code": "7", "act": "relu", "bias": False}
    for options in config.model.options, load_config(tmp_path / "saved.yaml").model.options:
        assert repr(options) == repr(expected)
