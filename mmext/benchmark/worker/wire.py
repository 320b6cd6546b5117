"""Messages between processes: a line of JSON, and then the bytes of its arrays.

``pickle`` and ``multiprocessing.connection`` will not do: a peer has its own release of NumPy,
whose pickles need not match ours, and it imports this package under another name.
"""

import json
from typing import IO, Any, NamedTuple


class Array(NamedTuple):
    """A tensor as a NumPy array. ``dtype`` is the tensor's, which NumPy may lack."""

    values: Any
    dtype: str
    channels_last: bool = False


def from_torch(tensor: Any) -> Array:
    import torch

    dtype = str(tensor.dtype).removeprefix("torch.")
    last = tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()
    values = tensor.detach().cpu()
    return Array((values.float() if dtype == "bfloat16" else values).numpy(), dtype, last)


def to_torch(array: Array, device: Any) -> Any:
    import torch

    layout = torch.channels_last if array.channels_last else torch.contiguous_format
    values = torch.from_numpy(array.values)
    # A copy, so that its memory is aligned as torch's own is.
    return values.to(device, getattr(torch, array.dtype), copy=True, memory_format=layout)


def send(stream: IO[bytes], message: dict[str, Any]) -> None:
    arrays = []

    def encode(value: Any) -> Any:
        if isinstance(value, Array):
            arrays.append(value.values)
            return {"__array__": [value.values.shape, value.values.dtype.str, *value[1:]]}
        if isinstance(value, dict):
            return {key: encode(item) for key, item in value.items()}
        return [encode(item) for item in value] if isinstance(value, list | tuple) else value

    stream.write(json.dumps(encode(message)).encode() + b"\n")
    for values in arrays:
        stream.write(values.tobytes())
    stream.flush()


def receive(stream: IO[bytes]) -> dict[str, Any]:
    """The next message. If the other side has gone, it raises ``EOFError``."""

    def decode(fields: dict[str, Any]) -> Any:
        if "__array__" not in fields:
            return fields
        import numpy

        shape, stored, *rest = fields["__array__"]
        size = int(numpy.prod(shape)) * numpy.dtype(stored).itemsize
        data = bytearray(stream.read(size))
        if len(data) < size:
            raise EOFError
        return Array(numpy.frombuffer(data, stored).reshape(shape), *rest)

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=decode)
