"""Which of a checkpoint's files an engine would load, and whether they are all there."""

import os
import re
from pathlib import Path

from megatron_nvfp4.audit.report import Report, some
from megatron_nvfp4.files.tensor_headers import INDEX, FileTensor, read_header, read_index
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe.layer_selection import format_layers

_SHARD = re.compile(r"(.*-)\d+-of-(\d{1,5})\.safetensors")
_LAYER = re.compile(r"(?<!mtp\.)\blayers\.(\d+)\.")
_DRAFT_FILE = "mtp.safetensors"  # SGLang adds it to the index's files
_REMEDY = "An engine will refuse the checkpoint, or leave those weights random. Download or export it again."


def loaded_tensors(folder: Path, shapes: ModelShapes, report: Report) -> tuple[dict[str, FileTensor], bool]:
    """The tensors, and whether no file is missing. Engines take the index's files, or without one all."""
    present = sorted(path.name for path in folder.glob("[!.]*.safetensors") if path.is_file())
    if not present:
        return {}, False
    places = read_index(folder) if (folder / INDEX).exists() else {}
    files = sorted({*places.values(), *({_DRAFT_FILE} & {*present})}) if places else present
    absent = [name for name in files if not os.path.isfile(folder / name)]  # noqa: PTH113  (overlong names)
    if absent := absent if places else _gaps(present):
        report.error("missing-shard", f"The checkpoint lacks the file {some(absent)}. {_REMEDY}")
    if strays := [name for name in present if name not in files]:
        report.warning(
            "stray-files",
            f"The checkpoint's index does not name {some(strays)}, which was not audited. Engines skip such "
            "a file, but transformers loads a model.safetensors in place of the index. Remove it.",
        )

    tensors: dict[str, FileTensor] = {}
    repeated = []
    for name in (name for name in files if name not in absent):
        header = read_header(folder / name)
        repeated += sorted(header.keys() & tensors.keys())
        tensors |= header
    if repeated:
        report.warning(
            "stray-files",
            f"More than one file holds {some(repeated)}, so the order of loading decides which an engine "
            "uses. Remove the files that an earlier save left.",
        )
    if lost := [name for name, file in places.items() if file not in absent and name not in tensors]:
        report.error("missing-shard", f"The checkpoint lacks {some(lost)}, which its index names. {_REMEDY}")
    elif not absent:
        numbers = {match[1] for match in map(_LAYER.search, tensors) if match}
        if empty := [layer for layer in range(len(shapes.layer_names)) if str(layer) not in numbers]:
            which = f"layer{'s' * (len(empty) > 1)} {format_layers(empty)}"
            report.error("missing-shard", f"The checkpoint has no tensor of {which}. {_REMEDY}")
    return tensors, not absent


def _gaps(present: list[str]) -> list[str]:
    """Without an index, names such as model-00001-of-00004 tell how many files there are."""
    series: dict[tuple[str, str], set[str]] = {}
    for match in filter(None, map(_SHARD.fullmatch, present)):
        series.setdefault((match[1], match[2]), set()).add(match[0])
    for (stem, count), names in series.items():
        if len(names) < int(count):
            whole = (f"{stem}{n:0{len(count)}}-of-{count}.safetensors" for n in range(1, int(count) + 1))
            return [name for name in whole if name not in names]
    return []
