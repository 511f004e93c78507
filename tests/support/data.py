"""Sums in the columns of DAPO-Math-17k, which verl's files share."""

import pyarrow
from pyarrow import parquet


def dapo_rows(count, first=0):
    return [
        {
            "data_source": "sums",
            "prompt": [
                {"content": f"What is {11 + 7 * n} times {13 + n}? Give only the number.", "role": "user"}
            ],
            "ability": "MATH",
            "reward_model": {"ground_truth": str((11 + 7 * n) * (13 + n)), "style": "rule"},
            "extra_info": {"index": str(n)},
        }
        for n in range(first, first + count)
    ]


def write_parquet(path, rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def save_letter_tokenizer(folder, template):
    """A token for each ASCII character. It puts <begin> before a text, and <end> after it."""
    from tokenizers import Tokenizer, decoders, models, processors
    from transformers import PreTrainedTokenizerFast

    letters = Tokenizer(models.BPE({chr(number): number for number in range(128)}, []))
    letters.decoder = decoders.Fuse()
    letters.add_special_tokens(["<begin>", "<end>", "<turn>", "<think>"])
    ends = [("<begin>", 128), ("<end>", 129)]
    letters.post_processor = processors.TemplateProcessing("<begin> $A <end>", special_tokens=ends)
    marks = {"bos_token": "<begin>", "eos_token": "<end>"}
    PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=template, **marks).save_pretrained(folder)
    return folder
