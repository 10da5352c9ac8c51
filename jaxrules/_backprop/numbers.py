"""Arrays on one line: their numbers if they are few, else a summary."""

from typing import Any

import jax
import numpy as np

MOST_ENTRIES = 12


def shown(x: Any, most: int = MOST_ENTRIES) -> str:
    return ", ".join(shown_in_parts(x, most))


def shown_in_parts(x: Any, most: int) -> list[str]:
    if hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        return [f"{x.dtype}{list(x.shape)}"]  # random keys
    x = np.asarray(x)
    if 0 < x.size <= most:
        return [_nested(x.tolist())]
    parts = [f"{x.dtype}{list(x.shape)}"]
    wide = (np.abs(x) if x.dtype.kind == "c" else x).astype(np.float64)
    finite = wide[np.isfinite(wide)]
    if finite.size:
        parts.append(f"{finite.min():.3g} to {finite.max():.3g}")
        if scale := np.abs(finite).max():
            parts.append(f"rms {scale * np.sqrt(np.mean((finite / scale) ** 2)):.3g}")
    counts = {"NaN": np.isnan(wide).sum(), "inf": np.isinf(wide).sum()}
    return parts + [f"{count} {kind}" for kind, count in counts.items() if count]


def _nested(values: Any) -> str:
    if isinstance(values, list):
        return f"[{', '.join(map(_nested, values))}]"
    return str(values) if isinstance(values, int) else f"{values + 0:.4g}"
