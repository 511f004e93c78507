"""A probe's report, for people."""

from typing import Any

from megatron_nvfp4.cli.output import print_table, printable

_RECIPE_COLUMNS = {
    "perplexity": ("Perplexity", ",.2f"),
    "kl": ("KL", "#.3g"),
    "logprob_gap": ("Logprob gap", "#.3g"),
    "score_correlation": ("Score corr.", ".4f"),
    "routing_flips": ("Routing flips", ".1%"),
    "mismatch_kl": ("Mismatch KL", "#.3g"),
    "mismatch_gap": ("Mismatch gap", "#.3g"),
}
_CACHE_COLUMNS = {
    "kv_cache_bytes": ("KV cache bytes a token", ","),
    "kv_cache_kl": ("KL of the cache alone", ".2g"),
}
_LAYER_COLUMNS = {
    "weight_error": ("Weight error", ".2%"),
    "share_of_four": ("Choosing 4", ".1%"),
    "kl": ("KL", ".2e"),
}


def print_report(report: dict[str, Any], with_layers: bool) -> None:
    from megatron_nvfp4.recipe.layer_selection import format_layers

    sample = f"{report['windows']} x {report['window_tokens']} tokens of {report['text']}"
    print(printable(f"{report['model']} on {sample}; BF16 perplexity {report['bf16_perplexity']:,.2f}\n"))
    _print_records("Recipe", report["recipes"], _RECIPE_COLUMNS)
    if any(found["kv_cache_kl"] for found in report["recipes"].values()):
        print()
        _print_records("Recipe", report["recipes"], _CACHE_COLUMNS)
    for name, found in report["recipes"].items():
        quantized = {str(one["index"]): one for one in found["layers"] if one["weight_error"] or one["kl"]}
        if with_layers and quantized:
            print(printable(f"\nQuantized layers of {name}; the KL of each alone is {report['layer_kl']}\n"))
            _print_records("Layer", quantized, _LAYER_COLUMNS)
    if suggestion := report.get("suggestion"):
        spared: dict[str, list[int]] = {}
        for block in filter(lambda block: block["bf16"], suggestion["blocks"]):
            spared.setdefault(block["modules"], []).append(block["layer"])
        where = "; ".join(f"{group} in layers {format_layers(found)}" for group, found in spared.items())
        spent, budget = (f"{suggestion[key] / 2**20:,.2f}" for key in ("spent_bytes", "budget_bytes"))
        print(printable(f"\n{suggestion['path']} keeps in BF16: {where} ({spent} of {budget} MiB)."))
        print(printable(f"Probe it beside {suggestion['extends']} on another text before you use it."))


def _print_records(title: str, records: dict[str, Any], columns: dict[str, tuple[str, str]]) -> None:
    rows = [
        [
            name,
            *(
                "-" if record[key] is None else format(record[key], spec)
                for key, (_, spec) in columns.items()
            ),
        ]
        for name, record in records.items()
    ]
    print_table([[title, *(heading for heading, _ in columns.values())], *rows])
