"""A linear layer fused with cross-entropy."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxrules._core.call import Arrays, Call
from jaxrules._core.dtypes import at_least_float32
from jaxrules._core.logged import only_logged
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.validation import Number, as_flag
from jaxrules._formulas.elementary import LAST, nan_where, soft_cap
from jaxrules._formulas.head import as_wide_as, head_gradients, head_logits
from jaxrules._formulas.information import best_class, expected_gap
from jaxrules._formulas.labels import IGNORED, INVALID
from jaxrules._formulas.softmax import MeshAxes, masked
from jaxrules._formulas.strong_zeros import masking_mul
from jaxrules._formulas.targets import token_weights
from jaxrules._kernels.table import Choice, Implementation
from jaxrules._ops.cross_entropy import (
    CLASS_WEIGHTS_IN_A_MEAN,
    class_mask,
    cross_entropy_loss_backward,
    cross_entropy_loss_forward,
    cross_entropy_loss_reference,
    loss_options,
    loss_weights,
    token_labels,
)
from jaxrules._ops.head import all_classes, head_options, logits_reference, on_every_device
from jaxrules._ops.linear_log_probs import LINEAR_LOG_PROBS, LogProbs
from jaxrules._ops.products import linear_operands
from jaxrules._tilings.token_loss import LossTokens, power_of_two_near

OP = "linear_cross_entropy_loss"
_NO_GRADIENT = (
    f"{OP}: its statistics are only for logging, but a derivative of `{{}}` was asked for. "
    "linear_log_probs returns a differentiable one. If you only log it, pass it through "
    "jax.lax.stop_gradient"
)


class TokenStatistics(NamedTuple):
    argmax: Array
    entropy: Array
    logsumexp: Array


jax.export.register_namedtuple_serialization(
    TokenStatistics, serialized_name="jaxrules.TokenStatistics"
)


def with_statistics(
    loss: Array,
    is_asked: bool,
    logits: Array,
    statistics: dict,
    softcap: Number | None,
    across: MeshAxes,
) -> Any:
    if not is_asked:
        return loss
    stats = statistics["stats"]
    lse = stats.logsumexp
    entropy = stats.log_sum + expected_gap(soft_cap(logits, softcap), stats, LAST, across)
    is_spoiled = statistics["dropped"] & ~jnp.isfinite(lse)
    columns = best_class(logits, across), entropy, lse
    return loss, *(jnp.where(is_spoiled, 0, each)[..., 0] for each in columns)


def linear_cross_entropy_loss_forward(
    x: Array,
    weight: Array,
    bias: Array | None,
    labels: Array,
    token_weight: Array,
    class_weights: Array | None,
    where: Array | None,
    *,
    transpose_weight: bool,
    precision: PrecisionLike,
    label_smoothing: Number,
    z_loss: Number,
    softcap: Number | None,
    across: MeshAxes,
    implementation: Choice | None,
    return_statistics: bool,
) -> tuple[Any, dict]:
    logits = as_wide_as(head_logits(x, weight, bias, transpose_weight, precision), token_weight)
    y, statistics = cross_entropy_loss_forward(
        logits,
        labels,
        None,
        token_weight,
        class_weights,
        where,
        reduction="none",
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        across=across,
        implementation=implementation,
    )
    y = with_statistics(y, return_statistics, masked(logits, where), statistics, softcap, across)
    return y, {"of_loss": statistics | {"logits": logits}, "dropped": statistics["dropped"]}


def linear_cross_entropy_loss_backward(
    dy: Array,
    x: Array,
    weight: Array,
    labels: Array,
    token_weight: Array,
    class_weights: Array | None,
    where: Array | None,
    of_loss: Arrays,
    dropped: Array,
    *,
    transpose_weight: bool,
    precision: PrecisionLike,
    label_smoothing: Number,
    z_loss: Number,
    softcap: Number | None,
    across: MeshAxes,
) -> tuple[Array, ...]:
    dlogits, _, dtoken_weight, dclass_weights = cross_entropy_loss_backward(
        dy,
        labels=labels,
        soft_labels=None,
        token_weight=token_weight,
        class_weights=class_weights,
        where=where,
        **of_loss,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        across=across,
    )
    dx, dweight = head_gradients(
        dlogits, x, weight, labels, dropped, across, transpose_weight, precision
    )
    dbias = dlogits
    return dx, dweight, dbias, dtoken_weight, dclass_weights


def linear_cross_entropy_loss_reference(
    x: Array,
    weight: Array,
    labels: Array,
    reduction: str = "mean",
    *,
    bias: Array | None = None,
    transpose_weight: bool = False,
    chunk_size: int | None = None,
    precision: PrecisionLike = None,
    class_weights: Array | None = None,
    vocab_axis_name: Hashable | None = None,
    where: Array | None = None,
    return_statistics: bool = False,
    **options: Any,
) -> Any:
    z = logits_reference(x, weight, bias, transpose_weight, precision, vocab_axis_name)
    class_weights, where = (all_classes(each, vocab_axis_name) for each in (class_weights, where))
    loss = cross_entropy_loss_reference(
        z, labels, reduction, class_weights=class_weights, where=where, **options
    )
    loss = on_every_device(loss, vocab_axis_name)
    if not return_statistics:
        return loss
    z = lax.stop_gradient(z if (cap := options.get("softcap")) is None else cap * jnp.tanh(z / cap))
    e = jnp.exp(z) * (1 if where is None else where)
    lse = jnp.log(e.sum(-1))
    statistics = e.argmax(-1).astype(jnp.int32), lse - (e * z).sum(-1) / e.sum(-1), lse
    return loss, TokenStatistics(*(on_every_device(each, vocab_axis_name) for each in statistics))


def _counts(call: Call, inputs: Arrays) -> Array:
    labels, token_weight = inputs["labels"][..., 0], inputs["token_weight"][..., 0]
    return (labels != IGNORED) & ((token_weight != 0) | ("token_weight" in call.wanted))


def _steepness(_: Call, inputs: Arrays) -> Any:
    class_weights = inputs["class_weights"]
    return 1.0 if class_weights is None else jnp.maximum(power_of_two_near(class_weights), 1)


LINEAR_CROSS_ENTROPY_LOSS = declare(
    linear_cross_entropy_loss_forward,
    linear_cross_entropy_loss_backward,
    LossTokens(
        {"x": 0, "labels": IGNORED, "token_weight": 0}, _counts, "labels", steepness=_steepness
    ),
    reference=linear_cross_entropy_loss_reference,
    constants=("labels", "where"),
    output_dtype=at_least_float32,
    widen=False,
    notes=f"""With `reduction="none"` each token has its own dy. Then the inputs are saved, and
    the logits are computed again.

    With few tokens or few classes, dz takes less room than dW or dx would. Then dz is saved, with
    the inputs.

    {CLASS_WEIGHTS_IN_A_MEAN}""",
)


@register(LINEAR_CROSS_ENTROPY_LOSS)
def linear_cross_entropy_loss(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    reduction: str = "mean",
    *,
    bias: ArrayLike | None = None,
    transpose_weight: bool = False,
    chunk_size: int | None = None,
    precision: PrecisionLike = None,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    label_smoothing: Number = 0.0,
    z_loss: Number = 0.0,
    softcap: Number | None = None,
    vocab_axis_name: Hashable | None = None,
    implementation: Implementation = None,
    where: ArrayLike | None = None,
    return_statistics: bool = False,
) -> Any:
    """The `cross_entropy_loss` of a linear layer's output, without storing all the logits.

    It equals `cross_entropy_loss(linear(x, weight, bias), labels)`, but computes the logits for one
    chunk of tokens at a time. The tokens and the vocabulary may both be sharded.

    Backward: `dz = dy·(softmax(z) − onehot(labels))` for each chunk's logits `z = x @ W + bias`,
    then `dx = dz @ Wᵀ` and `dW += xᵀ @ dz`. For a mean, `dz` is also divided by the total weight of
    the labels.

    **Cost.** A mean or a sum takes three matrix products with its gradients, and one without them.
    `reduction="none"` takes four, and a frozen `weight` saves one. In two cases `dz` is smaller
    than the gradients: when tokens < features (in half precision, when tokens ≤ 1.5 × features),
    and when classes ≤ features and no `chunk_size` is given. A call that trains `weight` then
    stores `dz` whole, and takes three products for every reduction.

    **Skipped tokens.** Unless `dz` is stored whole, a token is skipped if its label is ignored, or
    if its weight is 0 and `weights` needs no gradient. Each device moves its real tokens to the
    front, and stops after the last chunk that contains one. Shapes and results do not change.

    - Time is saved in whole chunks, so a call that fits in one chunk saves none.
    - Under `vmap`, the example with the most real tokens sets the time.
    - With Auto mesh axes, or with several devices and no mesh, tokens are only reordered within
      blocks of each axis, and the block with the most real tokens sets the time. Explicit axes and
      `shard_map` do not have this limit.

    Args:
        x: The hidden states, of shape `[..., features]`.
        weight: The weight `W`, of shape `[features, classes]`. If it is large and in half precision
            while `x` is float32, it is converted an eighth at a time to save memory. It is
            converted whole under Auto mesh axes, with several devices and no mesh, and by JAX
            0.10.2 on a CPU.
        labels: Integers with the shape of `x` without its last axis. A label out of range raises an
            error. Under `jit`, it makes a mean or a sum NaN, with the gradients of all tokens.
        reduction: "mean", "sum" or "none".
        bias: An array of shape `[classes]`, or None.
        transpose_weight: Whether the weight has the shape `[classes, features]`, as a tied
            embedding does.
        chunk_size: The largest number of tokens in a chunk. For a large vocabulary, the default is
            about 512 on a CPU and a few thousand on an accelerator.
        precision: The precision of the matrix products in both passes, as in `jnp.matmul`.
        weights: A factor for each token's loss, as in `cross_entropy_loss`.
        class_weights: A factor for each class, as in `cross_entropy_loss`.
        ignore_index: An integer label whose tokens add nothing to the loss or the gradients.
        label_smoothing: As in `cross_entropy_loss`.
        z_loss: As in `cross_entropy_loss`.
        softcap: As in `cross_entropy_loss`.
        vocab_axis_name: Inside `shard_map`, the mesh axis or tuple of axes over which the classes
            are split. `weight`, `bias`, `class_weights` and `where` are then this device's shards,
            while the labels index the whole vocabulary.
        implementation: How each chunk's softmax statistics are computed, as in
            `cross_entropy_loss`.
        where: Booleans of shape `[classes]`. False masks a class, such as the padding of a
            vocabulary. The entries of `weight` for a masked class must be finite.
        return_statistics: Whether to also return each token's argmax, entropy and logsumexp, for
            logging. If you use them, ignored tokens take the forward pass's matrix product too.
            Asking for their gradient raises an error: use `linear_log_probs` for that. In forward
            mode they have their true tangents, which cost more products unless `jit` can drop them.

    Returns:
        The loss, in at least float32. With `return_statistics`, a pair of the loss and a named
        tuple of `argmax`, `entropy` and `logsumexp`, each with an entry for every token, ignored or
        not.

    Examples:
        >>> x, labels = jnp.ones((1000, 8)), jnp.zeros(1000, jnp.int32)
        >>> loss = lambda w: jaxrules.linear_cross_entropy_loss(
        ...     x, w, labels, "sum", chunk_size=64
        ... )
        >>> print(jax.grad(loss)(jnp.zeros((8, 2)))[0])
        [-500.  500.]
    """
    options = loss_options(OP, reduction, label_smoothing, z_loss, softcap)
    x, weight, bias = linear_operands(OP, x, weight, bias, transpose_weight)
    tokens, classes = x.shape[:-1], weight.shape[int(not transpose_weight)]
    options |= head_options(OP, transpose_weight, chunk_size, precision, vocab_axis_name)
    options["return_statistics"] = as_flag(OP, "return_statistics", return_statistics)
    factors, class_weights = loss_weights(OP, weights, class_weights, tokens, classes)
    across, where = options["across"], class_mask(OP, where, (classes,))
    classes *= lax.axis_size(across)
    labels = token_labels(OP, labels, tokens, classes, ignore_index, weights)
    dtype = at_least_float32(x, weight, bias, factors, class_weights)
    token_weight = token_weights(labels, factors, class_weights, reduction, dtype, across)
    # The gradients are made before their cotangent is known, so a bad label's NaN comes after them.
    is_invalid = labels == INVALID
    labels = jnp.where(is_invalid, 0, labels)[..., None]
    y = LINEAR_CROSS_ENTROPY_LOSS(
        x,
        weight,
        bias,
        labels,
        token_weight[..., None],
        class_weights,
        where,
        implementation=implementation,
        **options,
    )
    loss, *statistics = jax.tree.leaves(y)
    is_invalid = is_invalid if reduction == "none" else is_invalid.any()
    loss = masking_mul(loss, nan_where(is_invalid, jnp.ones((), loss.dtype)))
    if not return_statistics:
        return loss
    argmax, entropy, logsumexp = statistics
    operands = x, weight, bias, where, labels
    return loss, TokenStatistics(
        argmax,
        _logged("entropy", entropy, operands, options),
        _logged("logsumexp", logsumexp, operands, options),
    )


def _logged(name: str, statistic: Array, operands: Any, options: dict[str, Any]) -> Array:
    fixed = {key: options[key] for key in ("transpose_weight", "precision", "chunk_size", "across")}
    cap = options["softcap"]
    cap, traced_cap = (None, cap) if isinstance(cap, Array) else (cap, None)

    def differentiable(
        x: Array, weight: Array, bias: Any, where: Any, ids: Array, traced_cap: Any
    ) -> Array:
        if where is not None:
            bias = jnp.where(where, 0.0 if bias is None else bias, -jnp.inf)
        softcap = cap if traced_cap is None else traced_cap
        outputs = LINEAR_LOG_PROBS(x, weight, bias, ids, temperature=1.0, softcap=softcap, **fixed)
        return getattr(LogProbs(*outputs), name).astype(dtype)

    dtype = statistic.dtype
    return only_logged(
        _NO_GRADIENT.format(name), differentiable, statistic, (*operands, traced_cap)
    )
