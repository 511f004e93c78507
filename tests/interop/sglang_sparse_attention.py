"""Lets SGLang serve DeepSeek-V3.2 and GLM-5 on a CPU, where their sparse-attention kernels cannot run.

The indexer is built and loaded as on a GPU, but never called: every token attends to all earlier ones.
That is the model's own result for up to `index_topk` tokens.
"""

from unittest.mock import patch

from sglang.srt.configs import model_config
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.models import deepseek_v2

_construct = deepseek_v2.DeepseekV2AttentionMLA.__init__


def construct_with_idle_indexer(self, *arguments, **options):
    with patch.object(model_config, "_DSA_ARCHITECTURES", SPARSE):
        _construct(self, *arguments, **options)
    self.use_dsa, self.skip_topk, self.next_skip_topk = False, None, None


SPARSE, model_config._DSA_ARCHITECTURES = model_config._DSA_ARCHITECTURES, ()
deepseek_v2.DeepseekV2AttentionMLA.__init__ = construct_with_idle_indexer
# As with CUDA, where GLM-5's indexer joins two of its linears.
dsa_indexer.Indexer._can_use_dsa_indexer_fusion = lambda self, config, is_neox_style: not is_neox_style
