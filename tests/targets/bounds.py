"""The most that each workload may cost, by the estimates of JAX 0.12.1's compilers."""

from dataclasses import dataclass

FOR_STATISTICS = 4  # MiB, for a few numbers a row


@dataclass(frozen=True)
class Bound:
    ratio: float  # our time over the baseline's
    mebibytes: float | None = None  # of scratch. None is the baseline's, and `FOR_STATISTICS`


FUSED, ATTENTION = "linear_cross_entropy_loss", "dot_product_attention"

# By op, or by op and size or variant. None is for every other.
H100 = {
    None: Bound(1.03),
    "mish": Bound(0.75),
    "bce_with_logits_loss": Bound(0.6, 4),
    "logsumexp": Bound(0.78),
    "entropy": Bound(1.04),  # the same passes, and some small kernels
    "add_rms_norm": Bound(1.08),  # the baseline normalizes the rounded sum, and we the exact one
    "cross_entropy_loss": Bound(0.4, 8),
    (FUSED, "16384×4096×128256"): Bound(0.99, 2560),
    (FUSED, "32768×1024×128256"): Bound(0.895, 2048),
    "distillation_loss": Bound(0.75, 8),
    "linear_distillation_loss": Bound(1, 3072),
    ("linear_distillation_loss", "16384×4096×128256"): Bound(1.015, 3600),  # dW adds up in float32
    "linear_log_probs": Bound(1.31, 2560),  # it computes the logits twice
    # It computes the scores twice, and in half precision they are float32.
    (ATTENTION, "causal"): Bound(1.05, 1250),
    (ATTENTION, "causal array"): Bound(1.17, 1250),
    (ATTENTION, "no mask"): Bound(1.77, 1250),
    (ATTENTION, "short"): Bound(1.47, 840),
    (ATTENTION, "decoding"): Bound(1.37),  # it looks for NaN in the cache
    "max_pool": Bound(0.36, 28),
    "batch_norm": Bound(0.95),
    "embedding": Bound(0.62, 4),
    "cosine_similarity": Bound(0.83),
    "linear_recurrence": Bound(0.56, 270),
    "selective_scan": Bound(0.11, 430),
    "gated_delta_rule": Bound(0.075, 225),
    "ctc_loss": Bound(0.76, 450),
    "step": Bound(0.935, 2850),
}
H100_KERNELS = {
    "softmax": Bound(1.03),
    "log_softmax": Bound(1.03),
    "logsumexp": Bound(0.8),
    "layer_norm": Bound(0.68, 36),
    "rms_norm": Bound(0.66, 20),
    "add_rms_norm": Bound(0.8, 20),
    "cross_entropy_loss": H100["cross_entropy_loss"],
    (FUSED, "16384×4096×128256"): Bound(0.985, 2560),
    (FUSED, "32768×1024×128256"): Bound(0.89, 2048),
}


def bound_of(workload, table):
    keys = (workload.op, workload.size), (workload.op, workload.variant), workload.op, None
    return next(table[key] for key in keys if key in table)
