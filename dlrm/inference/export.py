"""`dlrm export`: the model as ONNX, and its encoder and embeddings as open files."""

import importlib.util
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

from dlrm.batch import Batch
from dlrm.checkpoint import RunFolder
from dlrm.config import load_config
from dlrm.data import Encoder
from dlrm.durable import staged
from dlrm.errors import DlrmError
from dlrm.inference.weights import load_model
from dlrm.model import Model, NetworkClass
from dlrm.model.layout import stored_parts
from dlrm.tasks import output_names, predictions

_ROWS_AT_ONCE = 1 << 18


def export_run(run: Path, out: Path, network: NetworkClass = None) -> None:
    """Writes the folder `out`, whole or not at all."""
    if importlib.util.find_spec("onnxscript") is None:
        raise DlrmError("export needs its extra: pip install onnx onnxscript")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DlrmError(f"{out} already exists: export to a new or empty folder")
    checkpoint = RunFolder(run).best()
    encoder = checkpoint.encoder()
    config = load_config(checkpoint.config(), {"kernels": "reference"})
    model = load_model(checkpoint, encoder.shape, config, torch.device("cpu"), network)
    with staged(out.resolve()) as folder:
        folder.mkdir(parents=True)
        encoder.export(folder / "encoder")
        _write_embeddings(model, encoder, folder / "embeddings")
        try:
            _write_onnx(_Served(model, encoder).eval(), folder / "model.onnx")
        except torch.onnx.OnnxExporterError as error:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise DlrmError(
                f"torch cannot export {type(model.network).__name__} to ONNX: {reason}"
            ) from error


class _Served(nn.Module):
    """The model with an output for each label."""

    def __init__(self, model: Model, encoder: Encoder) -> None:
        super().__init__()
        self.model, self.logit_offset, self.tasks = model, encoder.logit_offset, encoder.tasks

    def forward(
        self,
        dense: Tensor,
        ids: Tensor,
        offsets: Tensor,
        id_weights: Tensor | None,
        sequences: tuple[Tensor, ...],
    ) -> list[Tensor]:
        sequences = tuple(_for_each_sample(own, dense.shape[0]) for own in sequences)
        batch = Batch(dense, ids, offsets, id_weights=id_weights, sequences=sequences)
        logits = self.model.score(batch)
        return predictions(self.tasks, logits + self.logit_offset)


def _for_each_sample(sequence: Tensor, samples: int) -> Tensor:
    """One history may stand for all samples. ONNX cannot branch on that, so it sets a step of 0."""
    step = (torch.arange(sequence.shape[0]) == 1).sum()
    return sequence[torch.arange(samples) * step]


def _write_onnx(served: _Served, path: Path) -> None:
    shape, samples = served.model.shape, 3
    offsets = torch.arange(samples * len(shape.tables) + 1) * 2
    ids, is_weighted = torch.zeros(int(offsets[-1])).long(), any(t.weighted for t in shape.tables)
    sequences = tuple(ids.new_zeros(samples, sequence.length) for sequence in shape.sequences)
    weights = ids.float() if is_weighted else None
    example = torch.zeros(samples, shape.dense), ids, offsets, weights, sequences
    names = ["dense", "ids", "offsets", *["id_weights"] * is_weighted]
    names += [f"sequence_{number}" for number in range(len(sequences))]
    free = {0: torch.export.Dim.DYNAMIC}
    bags = free if shape.tables else None
    for logger in "torch.onnx", "onnx_ir":
        logging.getLogger(logger).setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            served,
            example,
            input_names=names,
            output_names=output_names(served.tasks),
            dynamic_shapes=[
                free,
                bags,
                bags,
                free if is_weighted else None,
                (free,) * len(sequences),
            ],
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    program.save(path, external_data=True)


def _write_embeddings(model: Model, encoder: Encoder, folder: Path) -> None:
    """A file per table, numbered because a column's name may not be fit for a path."""
    folder.mkdir()
    files, weights = {}, model.named_values()
    for number, table in enumerate(model.shape.tables):
        name, parts = table.name, stored_parts(table, model.spec.dim)
        files[name] = f"table-{number:04}.parquet"
        first, *remainder = (weights[f"tables/{part.name}"] for part in parts)
        has_ids = name in encoder.vocabulary_names()
        keys = encoder.table_ids(name) if has_ids else pa.table({"row": np.arange(table.rows)})
        vectors = pa.list_(pa.float32(), first.shape[1])
        schema = keys.schema.append(pa.field("embedding", vectors)).with_metadata({"table": name})
        with pq.ParquetWriter(folder / files[name], schema, use_dictionary=False) as writer:
            for block in keys.to_batches(_ROWS_AT_ONCE):
                rows = torch.from_numpy(block["row"].to_numpy().astype(np.int64))
                own = first[rows // (table.collisions or 1)].float()
                own = own * remainder[0][rows % table.collisions] if remainder else own
                values = pa.array(own.flatten().numpy())
                embeddings = pa.FixedSizeListArray.from_arrays(values, type=vectors)
                writer.write(pa.record_batch([*block.columns, embeddings], schema=schema))
    index = json.dumps(files, indent=2, ensure_ascii=False)
    (folder / "tables.json").write_text(index + "\n", encoding="utf-8")
