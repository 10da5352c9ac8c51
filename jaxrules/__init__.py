"""JAX ops with hand-written backward passes that read like the textbook."""

from jaxrules import backward
from jaxrules._backprop import backprop
from jaxrules._backprop.saved import saved_for_backward
from jaxrules._check import assert_gradients, check
from jaxrules._core.forward_mode import forward_mode
from jaxrules._core.registry import rules
from jaxrules._core.rule import Rule
from jaxrules._explain import explain
from jaxrules._kernels.preference import prefer
from jaxrules._ops.activations import (
    elu,
    gelu,
    leaky_relu,
    mish,
    relu,
    relu_squared,
    sigmoid,
    silu,
    softplus,
    tanh,
)
from jaxrules._ops.arithmetic import add, div, exp, log, mul, neg, pow, sub
from jaxrules._ops.attention import dot_product_attention
from jaxrules._ops.binary_cross_entropy import bce_loss, bce_with_logits_loss
from jaxrules._ops.channel_norms import batch_norm, group_norm
from jaxrules._ops.convolution import conv
from jaxrules._ops.cross_entropy import cross_entropy_loss
from jaxrules._ops.ctc import ctc_loss
from jaxrules._ops.delta_rule import gated_delta_rule
from jaxrules._ops.distillation import distillation_loss, linear_distillation_loss
from jaxrules._ops.dropout import dropout
from jaxrules._ops.embedding import embedding
from jaxrules._ops.experts import grouped_linear
from jaxrules._ops.gates import geglu, skip_gate, swiglu
from jaxrules._ops.indexing import pick
from jaxrules._ops.linear_cross_entropy import linear_cross_entropy_loss
from jaxrules._ops.linear_log_probs import linear_log_probs
from jaxrules._ops.losses import huber_loss, l1_loss, mse_loss
from jaxrules._ops.matrices import polar, spd_log, spd_power
from jaxrules._ops.norms import add_rms_norm, layer_norm, rms_norm
from jaxrules._ops.pooling import avg_pool, max_pool
from jaxrules._ops.products import dot, linear, matmul
from jaxrules._ops.recurrences import linear_recurrence, selective_scan
from jaxrules._ops.reductions import max, mean, min, sum
from jaxrules._ops.rope import rope
from jaxrules._ops.softmax import entropy, log_softmax, logsumexp, softmax
from jaxrules._ops.solvers import fixed_point
from jaxrules._ops.surrogates import clip_gradient, fake_quantize, scale_gradient, straight_through
from jaxrules._ops.vector_norms import cosine_similarity, l2_norm, normalize
from jaxrules._rewrite import rewrite

__version__ = "0.1.0"

__all__ = [
    "Rule",
    "add",
    "add_rms_norm",
    "assert_gradients",
    "avg_pool",
    "backprop",
    "backward",
    "batch_norm",
    "bce_loss",
    "bce_with_logits_loss",
    "check",
    "clip_gradient",
    "conv",
    "cosine_similarity",
    "cross_entropy_loss",
    "ctc_loss",
    "distillation_loss",
    "div",
    "dot",
    "dot_product_attention",
    "dropout",
    "elu",
    "embedding",
    "entropy",
    "exp",
    "explain",
    "fake_quantize",
    "fixed_point",
    "forward_mode",
    "gated_delta_rule",
    "geglu",
    "gelu",
    "group_norm",
    "grouped_linear",
    "huber_loss",
    "l1_loss",
    "l2_norm",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_cross_entropy_loss",
    "linear_distillation_loss",
    "linear_log_probs",
    "linear_recurrence",
    "log",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max",
    "max_pool",
    "mean",
    "min",
    "mish",
    "mse_loss",
    "mul",
    "neg",
    "normalize",
    "pick",
    "polar",
    "pow",
    "prefer",
    "relu",
    "relu_squared",
    "rewrite",
    "rms_norm",
    "rope",
    "rules",
    "saved_for_backward",
    "scale_gradient",
    "selective_scan",
    "sigmoid",
    "silu",
    "skip_gate",
    "softmax",
    "softplus",
    "spd_log",
    "spd_power",
    "straight_through",
    "sub",
    "sum",
    "swiglu",
    "tanh",
]
