"""`prefer`: which kernel `implementation=None` takes."""

import contextlib

import jax

from jaxrules._core.validation import as_choice

# Like JAX's own settings, it is part of every trace's key.
preferred = jax.make_user_context(None)


def prefer(implementation: str | None) -> contextlib.AbstractContextManager[None]:
    """Choose the implementation for all calls in a `with` block that do not name one.

    It reaches the ops inside Flax layers and `rewrite` too. A call that the kernel cannot take is
    unchanged. The block must enclose the call of a jitted function, or lie inside the function, and
    `jit` traces again for each preference. An op's backward pass follows its forward pass, wherever
    the gradient is taken.

    Args:
        implementation: "mosaic", "cudnn" or "splash"; "xla" to turn every kernel off; or None for
            the usual choice.

    Returns:
        A context manager for this thread. Blocks nest, and the innermost counts.

    Examples:
        >>> with jaxrules.prefer("mosaic"):
        ...     print(jaxrules.rms_norm(jnp.array([2.0, -2.0]), epsilon=0.0))
        [ 1. -1.]
    """
    as_choice(
        "prefer", "implementation", implementation, (None, "xla", "mosaic", "cudnn", "splash")
    )
    return preferred(implementation)
