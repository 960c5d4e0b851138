"""The process that hands out turns on each GPU. It imports only the standard library and `core`."""
