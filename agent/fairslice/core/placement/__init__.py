"""Which node, and which of its GPUs. `placer.Placer` is the way in."""
