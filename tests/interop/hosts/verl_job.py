"""A small GRPO job for verl's own trainer. tests/gpu/test_verl.py runs it, and check_verl.py its parts."""

import pyarrow as pa
import pyarrow.parquet as pq

from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.settings import Request
from tests.support.models import config_of, save_model_of

RECIPE, STEPS, VOCABULARY = "nvfp4-rl", 3, 128
MISMATCH = "training/rollout_probs_diff_mean"
_REWARD = """
def compute_score(solution_str, **_):
    words = solution_str.split()
    return sum(word[-1] in "13579" for word in words) / max(len(words), 1)
"""


def save_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    # verl's agent loop looks for the last two in any Qwen model's tokenizer.
    names = [*(f"w{number}" for number in range(VOCABULARY - 2)), "\n", "<|im_end|>"]
    words = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0")
    tokenizer.chat_template = (
        "{% for one in messages %}w1 {{ one.content }} {% endfor %}{{ 'w2' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_job(folder, engine, **sizes):
    """The model's folder, the settings of `emit`, and all the overrides for `verl.trainer.main_ppo`."""
    config = config_of("qwen3_moe", vocab_size=VOCABULARY, mlp_only_layers=[], **sizes)
    save_tokenizer(weights := save_model_of(folder / "model", config))
    (folder / "reward.py").write_text(_REWARD)
    rows = [
        {
            "data_source": "odd words",
            "prompt": [{"role": "user", "content": f"w{number + 3} w{number + 40}"}],
            "reward_model": {"ground_truth": ""},
            "extra_info": {"index": number},
        }
        for number in range(32)
    ]
    pq.write_table(pa.Table.from_pylist(rows), prompts := folder / "prompts.parquet")
    data = f"""
        train_files={prompts} val_files={prompts} train_batch_size=8 max_prompt_length=16
        max_response_length=16 dataloader_num_workers=0
    """
    models = f"""
        model.path={weights} actor.optim.lr=1e-3 actor.ppo_mini_batch_size=8 actor.use_kl_loss=true
        actor.ppo_micro_batch_size_per_gpu=4 ref.log_prob_micro_batch_size_per_gpu=4
        actor.megatron.param_offload=true actor.megatron.optimizer_offload=true
        rollout.name={engine} rollout.n=4 rollout.log_prob_micro_batch_size_per_gpu=4 rollout.max_num_seqs=32
        rollout.max_model_len=64 rollout.gpu_memory_utilization=0.2 rollout.agent.num_workers=1
    """
    trainer = f"""
        n_gpus_per_node=1 nnodes=1 total_training_steps={STEPS} val_before_train=false save_freq={STEPS}
        logger=[console,file] default_local_dir={folder / "checkpoints"}
    """
    shapes = describe_model(weights)
    settings = emit("verl", Request(plan=plan_model(RECIPE, shapes), shapes=shapes))
    words = ["model_engine=megatron", "algorithm.adv_estimator=grpo", "reward.num_workers=1"]
    words.append("transfer_queue.backend.SimpleStorage.num_data_storage_units=1")
    words.append(f"reward.custom_reward_function.path={folder / 'reward.py'}")
    for section, keys in (("data", data), ("actor_rollout_ref", models), ("trainer", trainer)):
        words += [f"{section}.{key}" for key in keys.split()]
    return weights, settings, words + settings.args
