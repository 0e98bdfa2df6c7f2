"""`dlrm serve`."""

from typing import Annotated

from typer import Option

from dlrm.cli import options
from dlrm.cli.extras import needs_extra


def serve(
    run: options.Run,
    host: Annotated[str, Option(help="Beyond loopback, DLRM_TOKEN must be set.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    device: options.Device = "cpu",
    precision: options.ScoringPrecision = "fp32",
    quantize: options.Quantize = None,
    model: options.Model = None,
) -> None:
    """Score rows over HTTP, and follow the run when it comes to hold another model."""
    with needs_extra("serve"):
        from dlrm.serving.server import serve

    serve(run, host, port, device=device, precision=precision, quantize=quantize, model=model)
