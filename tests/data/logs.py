"""Small logs, and ways to compare what they encode to."""

import csv
import io

import numpy as np
import pandas as pd

from dlrm.data import Scan

COLUMNS = ["y", "user_id", "city", "price", "tags", "time"]


def shop_rows(count=60):
    generator = np.random.default_rng(0)
    cities = ["Zürich", "New York", 'the "Big" Apple', "Bonn, DE", ""]
    return [
        [
            str(n % 2),
            str(100 + n % 7),
            cities[n % 5],
            "" if n % 11 == 3 else str(round(generator.normal(20, 30), 2)),
            "|".join(generator.choice(list("abcd"), n % 3, replace=False)),
            str(1_700_000_000 + int(generator.integers(0, 400_000))),
        ]
        for n in range(count)
    ]


def as_csv(rows, header=COLUMNS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows][not header :])
    return text.getvalue()


def samples_of(batches):
    """Each sample as (dense values, bags, label, weight), however it was batched."""
    samples = []
    for batch in batches:
        if batch.offsets is None:
            bags = batch.ids[:, :, None].tolist()
        else:
            flat = np.split(batch.ids.numpy(), batch.offsets.numpy())[1:-1]
            tables = len(flat) // max(len(batch), 1)
            bags = [
                [bag.tolist() for bag in flat[n * tables :][:tables]] for n in range(len(batch))
            ]
        extras = ([None] * len(batch) if t is None else t.tolist() for t in batch.tensors()[3:5])
        samples += zip(batch.dense.tolist(), bags, *extras, strict=True)
    return samples


def scanned(encoder, source, labelled=False, **options):
    return samples_of(batch for batch, _ in Scan(encoder, source, labelled=labelled, **options))


def first_table(encoder, source):
    """The row that each sample takes in the first table."""
    return [bags[0][0] for _, bags, _, _ in scanned(encoder, source)]


def vocabulary(encoder, table):
    return encoder.table_ids(table)["id"].to_pylist()


def click_frame(rows=3000, seed=0):
    """A log in which users and items matter, and in which hardly two rows are alike."""
    random = np.random.default_rng(seed)
    user, item = random.integers(100, size=rows), random.integers(50, size=rows)
    clicked = random.logistic(size=rows) < np.sin(user) + np.cos(item) - 1
    price = random.gamma(2, 10, rows).round(2)
    return pd.DataFrame({"user_id": user, "item_id": item, "price": price, "y": clicked * 1})
