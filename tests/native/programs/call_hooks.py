"""Calls each function of the driver that is named on stdin, with zeros, and says what it answers."""

import ctypes
import json

cuda = ctypes.CDLL("libcuda.so.1")
# The driver reads through some first parameters before it checks anything.
zeros = [ctypes.create_string_buffer(4096), *[None] * 11]
symbols = [symbol for symbol in json.loads(input()) if hasattr(cuda, symbol)]
print(json.dumps({symbol: getattr(cuda, symbol)(*zeros) for symbol in symbols}))
