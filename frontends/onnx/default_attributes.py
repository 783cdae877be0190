"""The defaults of ONNX Runtime's own attributes, for those that no converter takes.

ONNX has no schemas for that domain. A node may still spell out such an attribute at its default.
"""

import numpy as np

_NORM_EPSILON = float(np.float32(1e-6))

DEFAULTS: dict[str, dict[str, object]] = {
    "Attention": {"rotary_embedding_dim": 0},
    "FusedGemm": {"activation_gamma": 0.0},
    "QAttention": {"do_rotary": 0, "past_present_share_buffer": 0},
    "GroupQueryAttention": {
        **dict.fromkeys(("k_quant_type", "v_quant_type"), "NONE"),
        **dict.fromkeys(("kv_cache_bit_width", "qk_output", "sliding_window_cache"), 0),
        **dict.fromkeys(("k_norm_epsilon", "q_norm_epsilon", "qk_norm_epsilon"), _NORM_EPSILON),
    },
}
