"""A layer rule in an installable package. Install it wherever the recipe is read, then name it in a recipe:

pip install ./examples/custom_rule
megatron-nvfp4 plan examples/custom_rule/recipe.yaml --model configs/models/qwen3-30b-a3b.json
"""


def middle(site, layout, share: float) -> bool:
    """Whether `site` lies in the given share of the layers around the middle of the model.

    `site` is one linear of one layer, with `.layer`, `.module` and `.mtp`. `layout.layers` has an entry for
    each layer. `share` comes from the rule's `options`. The answer must be the same in every process.
    """
    count = len(layout.layers)
    kept = round(share * count)
    first = (count - kept) // 2
    return first <= site.layer < first + kept
