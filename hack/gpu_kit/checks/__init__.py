"""Each starts probes, and judges what they report."""
