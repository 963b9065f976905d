"""Array views without a reference count, whose slices need no atomic operations."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def borrow_arrays(_: Any, arguments: Any) -> Any:
    """Return a tuple whose arrays do not own their memory.

    Only for an argument of a kernel that Python calls, since the caller then keeps it alive.
    """

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fields = cgutils.unpack_tuple(builder, values[0])
        for index, field_type in enumerate(arguments):
            if isinstance(field_type, types.Array):
                array = context.make_array(field_type)(context, builder, fields[index])
                array.meminfo = array.meminfo.type(None)
                fields[index] = array._getvalue()
        return context.make_tuple(builder, arguments, fields)

    return arguments(arguments), codegen
