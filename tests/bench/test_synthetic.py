import pytest
import torch

from dlrm.batch import InputShape, TableShape
from dlrm.bench.synthetic import SyntheticBatches
from dlrm.memory.traffic import distinct_rows

CPU = torch.device("cpu")


def samples(*tables, dense=3, **options):
    shape = InputShape(dense, tuple(TableShape(str(n), *table) for n, table in enumerate(tables)))
    return SyntheticBatches(shape, CPU, 0, **options)


@pytest.mark.parametrize("uniform", [False, True])
def test_ids_stay_within_their_tables_and_reach_every_row_of_small_ones(uniform):
    ids = samples((1,), (6,), (2**31 - 1,), uniform=uniform).draw(2000).ids
    assert set(ids[:, 0].tolist()) == {0}
    assert set(ids[:, 1].tolist()) == set(range(6))
    assert ids[:, 2].min() >= 0 and 2**30 < int(ids[:, 2].max()) < 2**31 - 1


def test_popular_ids_are_scattered_and_touch_as_many_rows_as_the_traffic_projection_expects():
    rows, hits = samples((10**6,)).draw(50_000).ids.unique(return_counts=True)
    assert hits.max() / 50_000 == pytest.approx(0.05, rel=0.1)  # ln 2 / ln 1,000,000
    assert rows[hits.topk(10).indices].diff().abs().min() > 1000
    assert len(rows) == pytest.approx(distinct_rows(10**6, 50_000), rel=0.02)


@pytest.mark.parametrize(("ragged", "lengths"), [(False, {4}), (True, set(range(9)))])
def test_bags_have_the_stated_mean_length(ragged, lengths):
    batch = samples((100, 4), (100, 1.5), ragged=ragged).draw(4000)
    found = batch.offsets.diff().view(-1, 2)
    assert set(found[:, 0].tolist()) == lengths
    assert found.float().mean(0).tolist() == pytest.approx([4, 1.5], rel=0.04)
    assert batch.offsets[-1] == len(batch.ids)


def test_a_seed_decides_the_batches_and_none_repeats():
    source, twin = samples((1000,)), samples((1000,))
    first = source.draw(50)
    assert torch.equal(first.ids, twin.draw(50).ids)
    assert not torch.equal(first.ids, source.draw(50).ids)


def test_labels_depend_on_both_the_ids_and_the_dense_values():
    batch = samples((3,)).draw(20_000)
    by_id = torch.stack([batch.labels[batch.ids[:, 0] == row].mean() for row in range(3)])
    assert by_id.max() - by_id.min() > 0.1
    assert torch.cat([batch.labels[None], batch.dense.T]).corrcoef()[0, 1:].abs().max() > 0.1
