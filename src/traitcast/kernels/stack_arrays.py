"""Small arrays on a kernel's stack, which the compiler may keep in registers."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array


@intrinsic
def allocate_stack_array(_: Any, shape: Any) -> Any:
    """Return an uninitialised float32 array that lives until the calling kernel returns.

    Call it outside any loop. Unlike a heap array, it is known to alias no other.
    """
    array_type = types.Array(types.float32, len(shape), "C")

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sizes = cgutils.unpack_tuple(builder, values[0])
        strides = [context.get_constant(types.intp, 4)]
        for size in reversed(sizes):
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.alloca(cgutils.int8_t, strides[0])
        data.align = 32
        array = context.make_array(array_type)(context, builder)
        data = builder.bitcast(data, array.data.type)
        populate_array(array, data, sizes, strides[1:], strides[-1], None)
        return array._getvalue()

    return array_type(types.UniTuple(types.intp, len(shape))), codegen
