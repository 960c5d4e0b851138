"""The arithmetic of shares once more, by another method and with none of the product's code."""


def water_fill(guarantees, weights, ceilings, capacity=1.0):
    """Raises one water level, by bisection, until the capacity is used or every vessel is full."""

    def at(level):
        return [min(c, g + w * level) for g, w, c in zip(guarantees, weights, ceilings, strict=True)]

    if sum(at(0)) > capacity:
        return [part * capacity / sum(at(0)) for part in at(0)]
    low, high = 0.0, 1e6
    for _ in range(100):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(at(middle)) <= capacity else (low, middle)
    return at(low)
