"""Renders a figure in memory, so that it can be written atomically."""

import io

from matplotlib.figure import Figure


def as_png(figure: Figure, dpi: int = 110) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=dpi)
    return image.getvalue()
