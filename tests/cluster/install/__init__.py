"""The chart, the image and the manual."""
