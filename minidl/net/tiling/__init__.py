"""Rows that are too large to go through a net whole: `tiles` cuts them, `blending` joins, and `slabs` scores."""
