"""What the estimates rest on. No figure lives in code: each comes from a file or option, with its source."""

from typing import Annotated, Any

from pydantic import Field

from megatron_nvfp4.files.document import Document
from megatron_nvfp4.files.settings import Section

# The bounds keep every product of these finite and above zero.
_Rate = Annotated[float, Field(ge=1e-6, le=1e9)]
_Cost = Annotated[float, Field(ge=0, le=1e6)]
_Share = Annotated[float, Field(ge=1e-6, le=1)]


class Figure[Value](Section):
    value: Value
    source: str


class Assumptions(Section):
    gpus_per_node: Figure[Annotated[int, Field(ge=1, le=1024)]]
    memory_gib: Figure[_Rate]
    memory_gb_per_second: Figure[_Rate]
    host_gb_per_second: Figure[_Rate]
    bf16_tflops: Figure[_Rate]
    nvfp4_tflops: Figure[_Rate] | None = None
    """Left out: the GPU has no such tensor cores, and multiplies in BF16. Likewise for MXFP8."""
    mxfp8_tflops: Figure[_Rate] | None = None
    matmul_efficiency: Figure[_Share]
    memory_efficiency: Figure[_Share]
    nvfp4_read_efficiency: Figure[_Share]
    mxfp8_read_efficiency: Figure[_Share]
    layer_microseconds: Figure[_Cost]
    sampler_memory_share: Figure[_Share]
    trainer_efficiency: Figure[_Share]
    nvfp4_training_overhead: Figure[_Cost]
    mxfp8_training_overhead: Figure[_Cost]
    backward_cost: Figure[_Cost]
    trainer_bytes_per_parameter: Figure[_Rate]
    trainer_memory_share: Figure[_Share]
    sync_gb_per_second: Figure[_Rate]
    sync_fixed_seconds: Figure[_Cost]
    delta_bf16_share: Figure[_Share] | None = None
    """Of the BF16 tensors' bytes, in an update that sends differences. Likewise for the packed ones."""
    delta_packed_share: Figure[_Share] | None = None
    drift_exponent: Figure[Annotated[float, Field(ge=0, le=4)]]


def with_sources(document: Document) -> Document:
    """A figure written without a source gets the place where it stands, never the one it overrides."""
    written = document.data.get("assumptions")
    if not isinstance(written, dict):
        return document

    def complete(name: str, figure: Any) -> Any:
        place = {"source": document.place(("assumptions", name))}
        if figure is None:
            return None
        return place | (figure if isinstance(figure, dict) else {"value": figure})

    figures = {name: complete(name, figure) for name, figure in written.items()}
    return Document(document.data | {"assumptions": figures}, document.places)
