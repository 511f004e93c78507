"""Runs `train` in bitwise mode against a real SGLang server on the same GPU. Exits 1 unless every gap is 0.

The model is three layers of Qwen3-30B-A3B with random weights. A step samples 16 responses of 1,024 tokens.
"""

from benchmarks import rl_step
from benchmarks.serving.server import Server, command_line, model_config, weightless_checkpoint, work_folder

FLAGS = "--load-format dummy --max-total-tokens 32768 --max-running-requests 16 --context-length 2048"
SETTINGS = (
    "bitwise=true steps=3 rollout.prompts_per_step=2 rollout.temperature=0.8 "
    "optimizer.name=sgd optimizer.lr=1e-2"
)


def main():
    parser = command_line(__doc__, layers=3)
    parser.add_argument("--set", action="append", default=[], help="a setting for `train`")
    arguments = parser.parse_args()
    recipe = arguments.recipe
    with work_folder(arguments) as folder:
        checkpoint = weightless_checkpoint(folder / "bitwise", model_config(arguments), recipe)
        with Server(arguments, checkpoint, recipe, *FLAGS.split(), bitwise=True) as server:
            lines = rl_step.run(
                *SETTINGS.split(),
                f"recipe={recipe}",
                f"model={arguments.model}",
                f"model_overrides.num_hidden_layers={arguments.layers}",
                "engine.kind=sglang",
                f"engine.urls=[{server.wait().url}]",
                *arguments.set,
            )
    for name in ("logprob_gap", "kl", "grad_norm", "response_tokens", "sample_seconds", "sync_bytes"):
        print(name, [line[name] for line in lines])
    raise SystemExit(not all(line["logprob_gap"] == line["kl"] == 0 for line in lines))


if __name__ == "__main__":
    main()
