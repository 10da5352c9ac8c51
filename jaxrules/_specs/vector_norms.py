"""Specs of `l2_norm`, `normalize` and `cosine_similarity`."""

import jax.numpy as jnp
from jax import Array

from jaxrules._ops import vector_norms as ops
from jaxrules._specs.examples import BadCall, Example, normal
from jaxrules._specs.operands import matrix
from jaxrules._specs.spec import Spec
from jaxrules._specs.workload import against, from_optax


def _normalize(x: Array) -> Array:
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


X = normal(4, 6, 8)
SPECS = [
    Spec(
        ops.l2_norm,
        [
            Example(x=X),
            Example(x=X, axis=(0, 2), keepdims=True),
            BadCall(ValueError, "axis", x=normal()),
            BadCall(TypeError, "keepdims", x=X, keepdims=1),
        ],
        [against(lambda x: jnp.linalg.norm(x, axis=-1), matrix)],
    ),
    Spec(
        ops.normalize,
        [
            Example(x=X),
            Example(x=X, axis=0, epsilon=2.0),  # about half of these are shorter
            BadCall(ValueError, "epsilon", x=X, epsilon=0.0),
        ],
        [against(_normalize, matrix)],
    ),
    Spec(
        ops.cosine_similarity,
        [
            Example(a=X, b=X),
            Example(a=X, b=normal(6, 1), axis=1, epsilon=2.0),
            BadCall(ValueError, "b", a=X, b=normal(6)),
            BadCall(ValueError, "axis", a=X, b=X, axis=3),
        ],
        [against(from_optax("cosine_similarity"), matrix, matrix)],
    ),
]
