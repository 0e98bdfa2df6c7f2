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
    """The model with a lookup that ONNX can express, and an output for each label."""

    def __init__(self, model: Model, encoder: Encoder) -> None:
        super().__init__()
        self.model, self.logit_offset, self.tasks = model, encoder.logit_offset, encoder.tasks

    def forward(self, dense: Tensor, ids: Tensor, offsets: Tensor) -> list[Tensor]:
        tables = self.model.tables
        summed = dense.new_zeros(offsets.shape[0] - 1, tables.dim)
        if tables.shapes:
            ends = offsets[1:]
            ending_here = ids.new_zeros(ids.shape[0] + 1).scatter_add(
                0, ends, torch.ones_like(ends)
            )
            bag = ending_here.cumsum(0)[:-1]
            table = bag % len(tables.shapes)
            rows = ids + tables.starts[table]
            # An id outside its table is sent past the last row, where the runtime refuses it.
            inside = (ids >= 0) & (rows < tables.starts[table + 1])
            values = nn.functional.embedding(rows.where(inside, len(tables.weight)), tables.weight)
            summed = summed.scatter_add(0, bag[:, None].expand(-1, tables.dim), values.float())
        logits = self.model.logits(Batch(dense, ids, offsets), summed)
        return predictions(self.tasks, logits + self.logit_offset)


def _write_onnx(served: _Served, path: Path) -> None:
    shape, samples = served.model.shape, 3
    offsets = torch.arange(samples * len(shape.tables) + 1) * 2
    example = torch.zeros(samples, shape.dense), torch.zeros(int(offsets[-1])).long(), offsets
    free = {0: torch.export.Dim.DYNAMIC}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            served,
            example,
            input_names=["dense", "ids", "offsets"],
            output_names=output_names(served.tasks),
            dynamic_shapes=[free, free, free] if shape.tables else [free, None, None],
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    program.save(path, external_data=True)


def _write_embeddings(model: Model, encoder: Encoder, folder: Path) -> None:
    """A file per table, numbered because a column's name may not be fit for a path."""
    folder.mkdir()
    files = {}
    for number, (name, span) in enumerate(model.tables.spans.items()):
        files[name] = f"table-{number:04}.parquet"
        weight = model.tables.weight.detach()[span]
        has_ids = name in encoder.vocabulary_names()
        keys = encoder.table_ids(name) if has_ids else pa.table({"row": np.arange(len(weight))})
        vectors = pa.list_(pa.float32(), model.tables.dim)
        schema = keys.schema.append(pa.field("embedding", vectors)).with_metadata({"table": name})
        with pq.ParquetWriter(folder / files[name], schema, use_dictionary=False) as writer:
            for block in keys.to_batches(_ROWS_AT_ONCE):
                rows = torch.from_numpy(block["row"].to_numpy().astype(np.int64))
                values = pa.array(weight[rows].float().flatten().numpy())
                embeddings = pa.FixedSizeListArray.from_arrays(values, type=vectors)
                writer.write(pa.record_batch([*block.columns, embeddings], schema=schema))
    index = json.dumps(files, indent=2, ensure_ascii=False)
    (folder / "tables.json").write_text(index + "\n", encoding="utf-8")
