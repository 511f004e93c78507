"""Finds one split of a data set, in a folder or on the Hugging Face hub.

The `datasets` library only lists the split's files. Its readers would guess the labels' types.
"""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_nvfp4.errors import InputError, suggest
from megatron_nvfp4.files.hub import hub_data_set

_HELD_OUT = re.compile(
    r"(?<!con)(?<!la)test|(?<!retri)(?<!medi)eval|h[eo]ld.?out|validat|(?<![a-z])(val|valid|dev)(set|data)?(?![a-z])"
)
_FILE_FORMATS = ("json", "csv", "parquet")


def open_split(source: str, subset: str | None, splits: Sequence[str]) -> tuple[str, Any]:
    """Its name for messages, and a list of its files; or a `Dataset`, if it is stored as Arrow tables."""
    try:
        found = _all_splits(source, subset)
    except Exception as error:  # it passes on the exceptions of many libraries
        reason = " ".join(str(error.__cause__ or error).split())[:400]
        raise InputError(f"Cannot load the data set {source}: {reason}\nCheck its name and subset.") from None
    if not isinstance(found, Mapping):
        return source, found
    for_training = not _HELD_OUT.search(splits[0].lower())
    only = list(found) if len(found) == 1 and len(splits) > 1 else []
    if for_training and only and _HELD_OUT.search(only[0].lower()):
        raise InputError(
            f"{source} has no split '{splits[0]}', and its split '{only[0]}' is not for training. Name the "
            "file to train on, or put 'train' in its name."
        )
    split = next((split for split in (*splits, *only) if split in found), None)
    if split is None:
        raise InputError(f"{source} has no split '{splits[0]}'. {suggest(splits[0], found)}")
    if for_training and isinstance(found[split], list):
        others = {file for name in found if _HELD_OUT.search(name.lower()) for file in found[name]}
        _refuse_held_out(found[split], others)
    return f"{source} ({split})", found[split]


def _refuse_held_out(files: list[Path], in_held_out_splits: set[Path]) -> None:
    """`datasets` puts all files whose names it does not know into the split `train`."""
    common = os.path.commonpath([file.parent for file in files])
    for file in files:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(file.relative_to(common))).lower()
        if file in in_held_out_splits or (_HELD_OUT.search(words) and "train" not in file.name.lower()):
            raise InputError(
                f"{file} looks like test data, and would be trained on. Name the file to train on, or put "
                "the word 'train' in the names of the training files alone, as in train-1.jsonl."
            )


def _all_splits(source: str, subset: str | None) -> Any:
    import datasets
    from huggingface_hub import snapshot_download

    name = hub_data_set(source)
    if name and datasets.config.HF_HUB_OFFLINE:
        source, name = snapshot_download(name, repo_type="dataset", local_files_only=True), None
    place = name or str(Path(source).expanduser().resolve())
    if not name and any(Path(place, mark).exists() for mark in ("state.json", "dataset_dict.json")):
        return datasets.load_from_disk(place)
    builder = datasets.load_dataset_builder(place, subset)
    if builder.name not in _FILE_FORMATS:
        return datasets.load_dataset(place, subset)
    folder, listed = Path(), builder.config.data_files
    if name:  # its files are listed as hf://datasets/OWNER/NAME@REVISION/FILE
        listed = {split: [url.split("/", 5)[5] for url in urls] for split, urls in listed.items()}
        wanted = ["README.md", *(glob.escape(file) for files in listed.values() for file in files)]
        folder = Path(snapshot_download(name, repo_type="dataset", allow_patterns=wanted))
    return {str(split): [folder / file for file in files] for split, files in listed.items()}
