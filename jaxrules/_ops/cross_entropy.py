"""Cross-entropy of logits against labels or probabilities."""

from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrules._core.dtypes import at_least_float32, is_float
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.rounding import upcast
from jaxrules._core.validation import (
    REDUCTIONS,
    Number,
    as_array,
    as_axis,
    as_choice,
    as_integer,
    as_mask,
    as_scalar,
    as_shaped,
)
from jaxrules._formulas.elementary import (
    LAST,
    batch_sum,
    mul_zero_inf,
    soft_cap,
    soft_cap_grad,
    zero_where,
)
from jaxrules._formulas.labels import (
    IGNORED,
    checked_labels,
    nan_where_invalid,
    nan_where_invalid_is_used,
)
from jaxrules._formulas.softmax import (
    MeshAxes,
    SoftmaxStatistics,
    log_probabilities,
    masked,
    probabilities,
)
from jaxrules._formulas.softmax_statistics import loss_statistics
from jaxrules._formulas.strong_zeros import masking_mul
from jaxrules._formulas.targets import Target, token_weights
from jaxrules._kernels.table import Choice, Implementation, choose_for_logits, logits_for_a_kernel


def is_dropped(labels: Array, token_weight: Array, loss: Array) -> Array:
    """Tokens that must not leak a NaN: the ignored, and those with no weight and no finite loss."""
    return (labels == IGNORED) | ((token_weight == 0) & ~jnp.isfinite(loss))


def add_up(parts: Array, reduction: str) -> Array:
    """The result, from each token's part of it. A mean's division is already in the weights."""
    return parts[..., 0] if reduction == "none" else jnp.sum(parts)


def cross_entropy_loss_forward(
    logits: Array,
    labels: Array,
    soft_labels: Array | None,
    token_weight: Array,
    class_weights: Array | None,
    where: Array | None,
    *,
    reduction: str,
    label_smoothing: Number,
    z_loss: Number,
    softcap: Number | None,
    across: MeshAxes,
    implementation: Choice | None,
) -> tuple[Array, dict]:
    z = soft_cap(masked(upcast(logits), where), softcap)
    q = Target(z, labels, soft_labels, class_weights, label_smoothing, across, where)
    stats = loss_statistics(masked(logits, where), LAST, softcap, across, implementation)
    lse = stats.finite_logsumexp
    loss = q.mass * stats.log_sum - q.dot_shifted(z, stats) + mul_zero_inf(z_loss, lse**2)
    dropped = is_dropped(labels, token_weight, loss)
    y = add_up(nan_where_invalid(token_weight * zero_where(dropped, loss), labels), reduction)
    return y, {"stats": stats, "loss": zero_where(dropped, loss), "dropped": dropped}


def cross_entropy_loss_backward(
    dy: Array,
    logits: Array,
    labels: Array,
    soft_labels: Array | None,
    token_weight: Array,
    class_weights: Array | None,
    stats: SoftmaxStatistics,
    loss: Array,
    dropped: Array,
    where: Array | None,
    *,
    label_smoothing: Number,
    z_loss: Number,
    softcap: Number | None,
    across: MeshAxes,
) -> tuple[Array, ...]:
    z = soft_cap(masked(logits, where), softcap)
    q = Target(z, labels, soft_labels, class_weights, label_smoothing, across, where)
    dy = nan_where_invalid_is_used(dy[..., None], labels)
    dloss = masking_mul(dy, token_weight)
    lse = stats.finite_logsumexp
    p = probabilities(z, stats)
    grad = q.logits_grad(z, stats) + 2 * z_loss * lse * p
    dlogits = zero_where(
        dropped, masked(masking_mul(dloss, grad * soft_cap_grad(logits, softcap)), where, 0)
    )
    log_p = masked(log_probabilities(z, stats), where, 0)
    dsoft_labels = zero_where(
        dropped, masking_mul(-dloss * (1 - label_smoothing), q.times_class_weights(log_p))
    )
    dtoken_weight = zero_where(dropped, masking_mul(dy, loss))
    dclass_weights = batch_sum(
        zero_where(dropped, masking_mul(-dloss, mul_zero_inf(q.unweighted, log_p)))
    )
    return dlogits, dsoft_labels, dtoken_weight, dclass_weights


def cross_entropy_loss_reference(
    logits: Array,
    labels: Array,
    reduction: str = "mean",
    *,
    weights: Array | None = None,
    class_weights: Array | None = None,
    ignore_index: int | None = -100,
    label_smoothing: Number = 0.0,
    z_loss: Number = 0.0,
    softcap: Number | None = None,
    axis: int = -1,
    where: Array | None = None,
    implementation: Implementation = None,
) -> Array:
    if softcap is not None:
        logits = jnp.where(logits == -jnp.inf, logits, softcap * jnp.tanh(logits / softcap))
    z = jnp.moveaxis(logits, axis, -1)
    classes = z.shape[-1]
    if where is not None and where.ndim > 1:
        where = jnp.moveaxis(jnp.broadcast_to(where, logits.shape), axis, -1)
    exists = jnp.ones(classes, z.dtype) if where is None else where.astype(z.dtype)
    class_weights = jnp.ones(classes, z.dtype) if class_weights is None else class_weights
    weights = 1.0 * (jnp.ones(z.shape[:-1], z.dtype) if weights is None else jnp.asarray(weights))
    if jnp.issubdtype(jnp.asarray(labels).dtype, jnp.floating):
        target = jnp.moveaxis(labels, axis, -1)
        total = weights.sum()
    else:
        labels = jnp.asarray(labels).astype(int)
        target = jax.nn.one_hot(labels, classes, dtype=z.dtype)
        weights = weights if ignore_index is None else weights * (labels != ignore_index)
        total = (weights * (target * class_weights).sum(-1)).sum()
    smoothed = (1 - label_smoothing) * target + label_smoothing / exists.sum(-1, keepdims=True)
    target = class_weights * smoothed * exists
    lse = jnp.log((jnp.exp(z) * exists).sum(-1))
    losses = weights * ((target * (lse[..., None] - z)).sum(-1) + z_loss * lse**2)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / total}[reduction]


CLASS_WEIGHTS_IN_A_MEAN = """With integer labels, `class_weights` are also in the total weight of a
    mean. So their gradient has a second term, which comes through that total."""

CROSS_ENTROPY_LOSS = declare(
    cross_entropy_loss_forward,
    cross_entropy_loss_backward,
    not_upcast=logits_for_a_kernel,
    materialized_gradients=("logits",),
    reference=cross_entropy_loss_reference,
    constants=("labels", "where"),
    output_dtype=at_least_float32,
    notes=f"""{CLASS_WEIGHTS_IN_A_MEAN}

    If no label counts, the loss and its gradient are 0.

    A label out of range raises an error, unless its weight is 0. Under `jit` it makes its row's
    loss NaN, and the row's gradient too, unless its dy is 0.""",
)


def loss_options(
    op: str, reduction: str, label_smoothing: Number, z_loss: Number, softcap: Number | None
) -> dict[str, Any]:
    as_choice(op, "reduction", reduction, REDUCTIONS)
    return {
        "reduction": "none" if reduction == "none" else "sum",
        "label_smoothing": as_scalar(op, "label_smoothing", label_smoothing, minimum=0, maximum=1),
        "z_loss": as_scalar(op, "z_loss", z_loss, minimum=0),
        "softcap": None if softcap is None else as_scalar(op, "softcap", softcap, positive=True),
    }


def token_labels(
    op: str,
    labels: Any,
    tokens: tuple[int, ...],
    classes: int,
    ignore_index: int | None,
    weights: Any,
) -> Array:
    if ignore_index is not None:
        ignore_index = as_integer(op, "ignore_index", ignore_index)
    as_shaped(op, "labels", labels, tokens, "one per row of logits")
    return checked_labels(op, "labels", labels, classes, ignore_index=ignore_index, weights=weights)


def loss_weights(
    op: str, weights: Any, class_weights: Any, tokens: tuple[int, ...], classes: int
) -> tuple[Array | None, Array | None]:
    if classes == 0:
        raise ValueError(f"{op}: `logits` need at least one class, got 0")
    if weights is not None:
        weights = as_shaped(op, "weights", weights, tokens, "one per label")
    if class_weights is not None:
        class_weights = as_shaped(op, "class_weights", class_weights, (classes,), "one per class")
        # They also enter a mean's total, and the two gradients nearly cancel: round only their sum.
        class_weights = upcast(class_weights) if is_float(class_weights) else class_weights
    return weights, class_weights


def class_mask(op: str, where: Any, shape: tuple[int, ...]) -> Array | None:
    """A mask that broadcasts to `shape`, and has an entry for each class."""
    mask = as_mask(op, "where", where, shape)
    return None if mask is None else jnp.broadcast_to(mask, (*mask.shape[:-1], shape[-1]))


def cross_entropy_inputs(
    op: str,
    logits: Any,
    labels: Any,
    reduction: str,
    weights: Any = None,
    class_weights: Any = None,
    ignore_index: int | None = -100,
    axis: int = -1,
    where: Any = None,
) -> dict[str, Any]:
    """The rule's arrays, checked, with the classes last."""
    given = as_array(op, "logits", logits)
    axis = as_axis(op, axis, given.shape)
    logits = jnp.moveaxis(given, axis, -1)
    tokens, classes = logits.shape[:-1], logits.shape[-1]
    factors, class_weights = loss_weights(op, weights, class_weights, tokens, classes)
    if where is not None and as_array(op, "where", where).ndim > 1:
        where = jnp.moveaxis(cast(Array, as_mask(op, "where", where, given.shape)), axis, -1)
    soft_labels = None
    if is_float(as_array(op, "labels", labels)):
        meaning = "floats are probabilities, one per logit; class labels must be integers"
        soft_labels = jnp.moveaxis(as_shaped(op, "labels", labels, given.shape, meaning), axis, -1)
        labels, counted_classes = jnp.zeros(tokens, jnp.int32), None
    else:
        labels = token_labels(op, labels, tokens, classes, ignore_index, weights)
        counted_classes = class_weights
    dtype = at_least_float32(logits, soft_labels, factors, class_weights)
    token_weight = token_weights(labels, factors, counted_classes, reduction, dtype)
    return {
        "logits": logits,
        "labels": labels[..., None],
        "soft_labels": soft_labels,
        "token_weight": token_weight[..., None],
        "class_weights": class_weights,
        "where": class_mask(op, where, logits.shape),
    }


@register(CROSS_ENTROPY_LOSS)
def cross_entropy_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    reduction: str = "mean",
    *,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    label_smoothing: Number = 0.0,
    z_loss: Number = 0.0,
    softcap: Number | None = None,
    axis: int = -1,
    where: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The softmax cross-entropy, `−log softmax(logits)[label]`.

    Backward: `dlogits = dy·(p − onehot(labels))`, where `p = softmax(logits)` is recomputed and not
    saved. For a mean, the gradient is also divided by the total weight of the labels.

    Args:
        logits: Unnormalized scores, with the classes along `axis`.
        labels: Integers with the shape of `logits` without `axis`, or probabilities with the shape
            of `logits`. A label out of range raises an error, or under `jit` makes its row NaN.
        reduction: "mean", "sum" or "none". The mean divides by the total weight of the labels that
            are not ignored, and is 0 if there are none.
        weights: A factor for each row's loss. A weight of 0 masks its row, whatever its label is.
        class_weights: A factor for each class, as in PyTorch. With integer labels, it is also part
            of the total weight that a mean divides by. With probabilities it is not.
        ignore_index: An integer label whose rows add nothing to the loss or the gradient.
        label_smoothing: The fraction of the target that is spread evenly over all classes, as in
            PyTorch. Like `z_loss` and `softcap`, it may be traced, and has no gradient.
        z_loss: The coefficient of an extra term `z_loss·logsumexp(logits)²` in each row's loss.
            `class_weights` do not apply to that term.
        softcap: If given, each logit `z` is replaced by `softcap·tanh(z / softcap)`. A logit of
            `-inf` stays `-inf`.
        axis: The axis of the classes.
        where: Booleans of shape `[classes]`, or that broadcast to `logits`. False masks a class,
            such as the padding of a vocabulary, which then gets no probability, no smoothing and no
            gradient. A label that names a masked class has an infinite loss.
        implementation: "xla", "mosaic" for the Mosaic GPU kernel, or None to choose automatically.

    Returns:
        The loss, in at least float32.

    Examples:
        >>> print(jax.grad(jaxrules.cross_entropy_loss)(jnp.array([1e8, 1e8]), 0))
        [-0.5  0.5]
    """
    op = "cross_entropy_loss"
    options = loss_options(op, reduction, label_smoothing, z_loss, softcap)
    inputs = cross_entropy_inputs(
        op, logits, labels, reduction, weights, class_weights, ignore_index, axis, where
    )
    # A kernel takes only the forward's statistics, so the op needs no tiling of its own.
    kernel = choose_for_logits(op, implementation, LAST, **inputs)
    return CROSS_ENTROPY_LOSS(**inputs, **options, across=(), implementation=kernel)
