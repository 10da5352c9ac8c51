"""The divergence of a student's distribution from its teacher's, from logits or from two heads."""

from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxrules._core.call import Arrays, Call
from jaxrules._core.dtypes import at_least_float32, cast, is_float
from jaxrules._core.op import declare
from jaxrules._core.registry import register
from jaxrules._core.validation import (
    REDUCTIONS,
    Number,
    as_array,
    as_choice,
    as_number,
    as_scalar,
    as_shaped,
)
from jaxrules._formulas.elementary import LAST, mul_zero_inf, zero_where
from jaxrules._formulas.head import as_wide_as, head_gradients, head_logits
from jaxrules._formulas.information import (
    Distribution,
    Mixture,
    difference,
    divergence,
    divergence_grad,
    softmax_of,
    tempered,
)
from jaxrules._formulas.softmax import MeshAxes, SoftmaxStatistics
from jaxrules._formulas.softmax_statistics import loss_statistics
from jaxrules._formulas.strong_zeros import masking_mul
from jaxrules._formulas.targets import token_weights
from jaxrules._ops.cross_entropy import add_up
from jaxrules._ops.head import class_count, head_options, logits_reference, on_every_device
from jaxrules._ops.products import linear_operands
from jaxrules._tilings.token_loss import LossTokens, power_of_two_near


def is_dropped(
    token_weight: Array, stats: SoftmaxStatistics, teacher_stats: SoftmaxStatistics
) -> Array:
    """Known before the loss is, so that one pass can compute that and the gradient."""
    is_spoiled = (token_weight == 0) & ~jnp.isfinite(stats.sum_exp + teacher_stats.sum_exp)
    return stats.is_empty | teacher_stats.is_empty | is_spoiled


def distance(p: Distribution, q: Distribution, m: Mixture, beta: float, across: MeshAxes) -> Array:
    if beta == 0:
        return divergence(p, q, across)
    if beta == 1:
        return divergence(q, p, across)
    return beta * divergence(p, m, across) + (1 - beta) * divergence(q, m, across)


def distance_grad(
    p: Distribution, q: Distribution, m: Mixture, beta: float, across: MeshAxes
) -> Array:
    """For the student's logits. The mixture's own gradient sums to 0, so it counts as fixed."""
    if beta == 0:
        return difference(q, p)
    if beta == 1:
        return divergence_grad(q, p, across)
    return divergence_grad(q, m, across, 1 - beta)


def temperature_gradient(
    dloss: Array,
    p: Distribution,
    q: Distribution,
    m: Mixture,
    dropped: Array,
    beta: float,
    temperature: Number,
    across: MeshAxes,
) -> Array | None:
    """`−Σ (dz ⊙ z + dt ⊙ t) / T`. Each row of `dz` sums to 0, so `log q` can stand for `z`."""
    if not isinstance(temperature, Array):
        return None
    if 0 < beta < 1:
        teachers = divergence_grad(p, m, across, beta)
    else:  # the divergence is the same with the two sides and `beta`'s ends exchanged
        teachers = distance_grad(q, p, m, 1 - beta, across)
    grad = mul_zero_inf(distance_grad(p, q, m, beta, across), q.log) + mul_zero_inf(teachers, p.log)
    return -jnp.sum(zero_where(dropped, masking_mul(dloss, grad))) / temperature


def distillation_loss_forward(
    logits: Array,
    teacher_logits: Array,
    token_weight: Array,
    *,
    reduction: str,
    beta: float,
    temperature: Number,
    across: MeshAxes,
) -> tuple[Array, dict]:
    teacher_logits = as_wide_as(teacher_logits, token_weight)
    z, t = tempered(logits, temperature), tempered(teacher_logits, temperature)
    stats = loss_statistics(z, LAST, None, across)
    teacher_stats = loss_statistics(t, LAST, None, across)
    q, p = softmax_of(z, stats), softmax_of(t, teacher_stats)
    m = Mixture(p, q, beta)
    loss = distance(p, q, m, beta, across)
    dropped = is_dropped(token_weight, stats, teacher_stats)
    y = add_up(mul_zero_inf(token_weight, zero_where(dropped, loss)), reduction)
    return y, {
        "stats": stats,
        "teacher_stats": teacher_stats,
        "loss": zero_where(dropped, loss),
        "dropped": dropped,
    }


def distillation_loss_backward(
    dy: Array,
    logits: Array,
    teacher_logits: Array,
    token_weight: Array,
    stats: SoftmaxStatistics,
    teacher_stats: SoftmaxStatistics,
    loss: Array,
    dropped: Array,
    *,
    beta: float,
    temperature: Number,
    across: MeshAxes,
) -> tuple[Array, Array, Array | None]:
    teacher_logits = as_wide_as(teacher_logits, token_weight)
    q = softmax_of(tempered(logits, temperature), stats)
    p = softmax_of(tempered(teacher_logits, temperature), teacher_stats)
    m = Mixture(p, q, beta)
    dloss = masking_mul(dy[..., None], token_weight)
    dlogits = zero_where(
        dropped, masking_mul(dloss / temperature, distance_grad(p, q, m, beta, across))
    )
    dtoken_weight = masking_mul(dy[..., None], loss)
    dtemperature = temperature_gradient(dloss, p, q, m, dropped, beta, temperature, across)
    return dlogits, dtoken_weight, dtemperature


def distillation_loss_reference(
    logits: Array,
    teacher_logits: Array,
    reduction: str = "mean",
    *,
    beta: float = 0.0,
    temperature: Number = 1.0,
    weights: Array | None = None,
) -> Array:
    def softmax(z: Array) -> Array:
        return jnp.exp(z / temperature) / jnp.exp(z / temperature).sum(-1, keepdims=True)

    def kl(a: Array, b: Array) -> Array:
        return (a * jnp.log(a / b)).sum(-1)

    p, q = softmax(teacher_logits), softmax(logits)
    m = beta * p + (1 - beta) * q
    losses = {0.0: kl(p, q), 1.0: kl(q, p)}.get(beta, beta * kl(p, m) + (1 - beta) * kl(q, m))
    weights = jnp.ones_like(losses) if weights is None else 1.0 * jnp.asarray(weights)
    losses = weights * losses
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


DISTILLATION_LOSS = declare(
    distillation_loss_forward,
    distillation_loss_backward,
    materialized_gradients=("logits",),
    reference=distillation_loss_reference,
    constants=("teacher_logits",),
    learned_options=("temperature",),
    output_dtype=at_least_float32,
    notes="""The loss is not multiplied by the square of the temperature, as it is in some
    libraries.""",
)


def _options(op: str, reduction: str, beta: float, temperature: Number) -> dict[str, Any]:
    as_choice(op, "reduction", reduction, REDUCTIONS)
    return {
        "reduction": "none" if reduction == "none" else "sum",
        "beta": as_number(op, "beta", beta, minimum=0, maximum=1),
        "temperature": as_scalar(op, "temperature", temperature, positive=True),
    }


def _token_weights(
    op: str, weights: Any, reduction: str, student: Array, *others: Array | None
) -> Array:
    """`[*tokens, 1]`, in the dtype that the loss is computed in."""
    tokens = student.shape[:-1]
    if weights is not None:
        weights = as_shaped(op, "weights", weights, tokens, "one per token")
    dtype = at_least_float32(student, weights, *others)
    labels = jnp.zeros_like(student, jnp.int32, tokens)
    return token_weights(labels, weights, None, reduction, dtype)[..., None]


@register(DISTILLATION_LOSS)
def distillation_loss(
    logits: ArrayLike,
    teacher_logits: ArrayLike,
    reduction: str = "mean",
    *,
    beta: float = 0.0,
    temperature: Number = 1.0,
    weights: ArrayLike | None = None,
) -> Array:
    """The KL divergence between a teacher's and a student's distributions, given their logits.

    With the temperature `T`, the distributions are `p_student = softmax(logits / T)` and
    `p_teacher = softmax(teacher_logits / T)`, and the default loss is `KL(p_teacher‖p_student)`. It
    is never negative, and stays accurate when the two are close. Some libraries multiply the loss
    by `T²`, but this one does not.

    Backward: `dlogits = dy·(p_student − p_teacher) / T`. For a `beta` above 0 it is
    `dy·c·p_student ⊙ (log(p_student / m) − KL(p_student‖m)) / T`, with the mixture `m` below, and
    `c = 1 − beta`, except that `c = 1` for `beta=1`. For a mean, the gradient is also divided by
    the total weight.

    A logit of `-inf` masks its class. The default loss is infinite if only the student masks a
    class, and still has the gradient above. The reverse divergence is infinite if only the teacher
    does, and then has the gradient 0. Neither gives NaN.

    Args:
        logits: The student's logits, with the classes along the last axis.
        teacher_logits: The teacher's logits, with the same shape. They are constants, and asking
            for their gradient raises an error.
        reduction: "mean", "sum" or "none". The mean is over the tokens, weighted by `weights`.
        beta: A Python number that selects the divergence. 0 gives `KL(p_teacher‖p_student)`, and 1
            gives the reverse, `KL(p_student‖p_teacher)`. A number in between gives the generalized
            Jensen-Shannon divergence, `beta·KL(p_teacher‖m) + (1 − beta)·KL(p_student‖m)`, where
            `m = beta·p_teacher + (1 − beta)·p_student`.
        temperature: A positive number that divides both sets of logits. It may be traced, and has a
            gradient.
        weights: A factor for each token's loss. A weight of 0 masks its token.

    Returns:
        The loss, in at least float32.

    Examples:
        >>> student, teacher = jnp.array([1e-4, -1e-4]), jnp.zeros(2)
        >>> print(f"{jaxrules.distillation_loss(student, teacher):.1e}")
        5.0e-09
    """
    op = "distillation_loss"
    options, logits = _options(op, reduction, beta, temperature), as_array(op, "logits", logits)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"{op}: `logits` need at least one class, got shape {logits.shape}")
    meaning = "the student's tokens and classes"
    teacher_logits = as_shaped(op, "teacher_logits", teacher_logits, logits.shape, meaning)
    token_weight = _token_weights(op, weights, reduction, logits, teacher_logits)
    return DISTILLATION_LOSS(logits, teacher_logits, token_weight, across=(), **options)


def linear_distillation_loss_forward(
    x: Array,
    weight: Array,
    bias: Array | None,
    teacher_x: Array,
    teacher_weight: Array,
    teacher_bias: Array | None,
    token_weight: Array,
    *,
    transpose_weight: bool,
    precision: PrecisionLike,
    beta: float,
    temperature: Number,
    across: MeshAxes,
) -> tuple[Array, dict]:
    logits = as_wide_as(head_logits(x, weight, bias, transpose_weight, precision), token_weight)
    teacher_logits = head_logits(
        teacher_x, teacher_weight, teacher_bias, transpose_weight, precision
    )
    options: Any = {"beta": beta, "temperature": temperature, "across": across}
    y, of_loss = distillation_loss_forward(
        logits, teacher_logits, token_weight, reduction="none", **options
    )
    of_loss |= {"logits": logits, "teacher_logits": teacher_logits}
    return y, {"of_loss": of_loss, "dropped": of_loss["dropped"]}


def linear_distillation_loss_backward(
    dy: Array,
    x: Array,
    weight: Array,
    token_weight: Array,
    of_loss: Arrays,
    dropped: Array,
    *,
    transpose_weight: bool,
    precision: PrecisionLike,
    beta: float,
    temperature: Number,
    across: MeshAxes,
) -> tuple[Array | None, ...]:
    dlogits, dtoken_weight, dtemperature = distillation_loss_backward(
        dy, token_weight=token_weight, **of_loss, beta=beta, temperature=temperature, across=across
    )
    dx, dweight = head_gradients(
        dlogits, x, weight, None, dropped, across, transpose_weight, precision
    )
    dbias = dlogits
    return dx, dweight, dbias, dtoken_weight, dtemperature


def linear_distillation_loss_reference(
    x: Array,
    weight: Array,
    teacher_x: Array,
    teacher_weight: Array,
    reduction: str = "mean",
    *,
    bias: Array | None = None,
    teacher_bias: Array | None = None,
    transpose_weight: bool = False,
    chunk_size: int | None = None,
    precision: PrecisionLike = None,
    vocab_axis_name: Hashable | None = None,
    **options: Any,
) -> Array:
    layout = transpose_weight, precision, vocab_axis_name
    logits = logits_reference(x, weight, bias, *layout)
    teacher_logits = logits_reference(teacher_x, teacher_weight, teacher_bias, *layout)
    loss = distillation_loss_reference(logits, teacher_logits, reduction, **options)
    return on_every_device(loss, vocab_axis_name)


def _has_weight(call: Call, inputs: Arrays) -> Array:
    return (inputs["token_weight"][..., 0] != 0) | ("token_weight" in call.wanted)


def _steepness(call: Call, inputs: Arrays) -> Array:
    """The gradient has a factor `1 / T`, and unless `beta` is 0 a difference of logarithms too."""
    temperature = inputs.get("temperature", call.options["temperature"])
    of_logarithms = 2**6 if call.options["beta"] else 1
    return of_logarithms * power_of_two_near(jnp.asarray(1 / temperature))


LINEAR_DISTILLATION_LOSS = declare(
    linear_distillation_loss_forward,
    linear_distillation_loss_backward,
    LossTokens(
        {"x": 0, "teacher_x": 0, "token_weight": 0},
        _has_weight,
        heads=(("x", "weight"), ("teacher_x", "teacher_weight")),
        steepness=_steepness,
    ),
    reference=linear_distillation_loss_reference,
    constants=("teacher_x", "teacher_weight", "teacher_bias"),
    learned_options=("temperature",),
    output_dtype=at_least_float32,
    widen=False,
    notes="""With `reduction="none"`, or with few tokens, it saves what
    `linear_cross_entropy_loss` does.""",
)


@register(LINEAR_DISTILLATION_LOSS)
def linear_distillation_loss(
    x: ArrayLike,
    weight: ArrayLike,
    teacher_x: ArrayLike,
    teacher_weight: ArrayLike,
    reduction: str = "mean",
    *,
    beta: float = 0.0,
    temperature: Number = 1.0,
    weights: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    transpose_weight: bool = False,
    chunk_size: int | None = None,
    precision: PrecisionLike = None,
    vocab_axis_name: Hashable | None = None,
) -> Array:
    """The `distillation_loss` of two linear layers' outputs, without storing all their logits.

    The logits are computed for one chunk of tokens at a time. Tokens of weight 0 are skipped,
    within the limits that `linear_cross_entropy_loss` describes.

    Backward: for each chunk's logits `z = x @ W + bias`, `dz` is that of `distillation_loss`. Then
    `dx = dz @ Wᵀ` and `dW += xᵀ @ dz`. A mean or a sum takes four matrix products in all, as
    autodiff does. With `reduction="none"`, both models' logits are recomputed, which makes six.

    Args:
        x: The student's hidden states, of shape `[..., features]`.
        weight: The student's weight `W`, of shape `[features, classes]`.
        teacher_x: The teacher's hidden states, which may have another number of features. Like the
            teacher's weight and bias, they are constants, and asking for their gradient raises an
            error.
        teacher_weight: The teacher's weight, of shape `[teacher's features, classes]`.
        reduction: "mean", "sum" or "none".
        beta: Selects the divergence, as in `distillation_loss`.
        temperature: As in `distillation_loss`. The loss is not multiplied by its square.
        weights: A factor for each token's loss. A weight of 0 masks its token.
        bias: The student's bias, of shape `[classes]`, or None. An entry of `-inf` masks its class,
            such as the padding of a vocabulary.
        teacher_bias: The teacher's bias, in the same form.
        transpose_weight: Whether both weights have the shape `[classes, features]`, as tied
            embeddings do.
        chunk_size: The largest number of tokens in a chunk. For a large vocabulary, the default is
            about 512 on a CPU and a few thousand on an accelerator.
        precision: The precision of the matrix products in both passes, as in `jnp.matmul`.
        vocab_axis_name: As in `linear_cross_entropy_loss`. It applies to both weights and both
            biases.

    Returns:
        The loss, in at least float32.

    Examples:
        >>> x = jnp.ones((1000, 8))
        >>> teacher = jnp.ones((1000, 1)), jnp.array([[100.0, 0.0]])
        >>> loss = lambda w: jaxrules.linear_distillation_loss(x, w, *teacher, "sum")
        >>> print(jax.grad(loss)(jnp.zeros((8, 2)))[0])
        [-500.  500.]
    """
    op = "linear_distillation_loss"
    options = _options(op, reduction, beta, temperature)
    student = x, weight, bias = linear_operands(op, x, weight, bias, transpose_weight)
    teacher = teacher_x, teacher_weight, teacher_bias = linear_operands(
        op, teacher_x, teacher_weight, teacher_bias, transpose_weight, "teacher_"
    )
    options |= head_options(op, transpose_weight, chunk_size, precision, vocab_axis_name)
    as_shaped(op, "teacher_x", teacher_x, (*x.shape[:-1], teacher_x.shape[-1]), "the tokens of `x`")
    classes = class_count(op, weight, transpose_weight)
    if (teachers := teacher_weight.shape[int(not transpose_weight)]) != classes:
        raise ValueError(
            f"{op}: `teacher_weight` has {teachers} classes and `weight` has {classes}. The two "
            "must share a vocabulary; if one is only padded, slice that weight"
        )
    token_weight = _token_weights(op, weights, reduction, *student, *teacher)
    if token_weight.dtype == jnp.float64 or not is_float(teacher_x):
        teacher_x = cast(teacher_x, token_weight.dtype)
    return LINEAR_DISTILLATION_LOSS(
        *student, teacher_x, teacher_weight, teacher_bias, token_weight, **options
    )
