"""Imported only when a plot is made, since it needs matplotlib."""

import io

import matplotlib.figure


class Figure(matplotlib.figure.Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows plain figures only once pyplot has drawn one."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()
