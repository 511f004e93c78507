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
