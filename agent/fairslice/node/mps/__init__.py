"""The MPS daemons."""
