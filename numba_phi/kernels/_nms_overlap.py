"""The test of two boxes, which `nms` uses on every target."""

from ..compiler.aliases import Float
from ..compiler.jit import jitable

Box = tuple[Float, Float, Float, Float]


@jitable
def overlaps(a: Box, b: Box, threshold: Float) -> bool:
    """Tell whether the IoU is over the threshold, with the roundings of PHI's `CalculateIoU`."""
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    if not (width > 0 and height > 0):
        return False
    both = width * height
    either = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - both
    return both / either > threshold
