"""The C++ tokenizer, called through tests/runtime/native/tokenizer_driver.cc."""

import ctypes
import functools
from array import array
from ctypes import byref, c_int64, c_size_t, c_void_p

from flashmem_tvm.text.tokenizer.table import encode_table
from tests.runtime.builds import build


class RefusedError(Exception):
    pass


@functools.cache
def driver():
    library = ctypes.CDLL(str(build("tokenizer_driver")))
    library.result_data.restype = c_void_p
    return library


def call(name, *arguments):
    function = getattr(driver(), name)
    function.restype = ctypes.c_bool
    succeeded = function(*arguments)
    result = ctypes.string_at(driver().result_data(), driver().result_size())
    if not succeeded:
        raise RefusedError(result.decode())
    return result


def counted(code, values, width=1):
    return array(code, values).tobytes(), c_size_t(len(values) // width)


class Native:
    def __init__(self, source):
        self.handle = c_void_p()
        self.table = source if isinstance(source, bytes) else encode_table(source.tokenizer)
        call("open_table", self.table, c_size_t(len(self.table)), byref(self.handle))

    def __del__(self):
        driver().close_table(self.handle)

    def encode(self, text, trusted=()):
        """`trusted` is True for all of the text, or ranges of its bytes."""
        data = text if isinstance(text, bytes) else text.encode()
        edges = [0, len(data)] if trusted is True else [edge for pair in trusted for edge in pair]
        work = (c_int64 * 2)()
        arguments = (data, c_size_t(len(data)), *counted("L", edges, 2), work)
        ids = array("i", call("encode_text", self.handle, *arguments)).tolist()
        assert 4 * len(ids) <= work[0] <= work[1]
        return ids

    def decode(self, ids, skip_special=False):
        return call("decode_ids", self.handle, *counted("i", ids), skip_special).decode()

    def stream(self, ids, at_start=True):
        """A piece for each id, and one for the end. Each must be UTF-8, and have cost no heap."""
        allocations = c_int64()
        pieces = call("stream_ids", self.handle, *counted("i", ids), at_start, byref(allocations))
        assert allocations.value == 0
        return [piece.decode() for piece in pieces.split(b"\xff")[:-1]]
