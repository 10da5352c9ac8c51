"""For a forward that is one arithmetic step, which half precision rounds just as well."""

from typing import Any

from jaxrules._core.call import Arrays, Call
from jaxrules._core.schedule import Schedule


class OneRounding(Schedule):
    """Casts nothing if the dtypes agree: on a GPU, a cast keeps it out of a product's kernel.

    It is not for a division, which XLA may turn into a product with a rounded reciprocal.
    """

    def forward(self, call: Call, inputs: Arrays) -> tuple[Any, Arrays]:
        types = call.types.values()
        agree = all(each.dtype == call.output_dtype and not each.weak_type for each in types)
        return call.forward(inputs, as_stored=inputs if agree else ())
