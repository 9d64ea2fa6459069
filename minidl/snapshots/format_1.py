"""Brings the header of a file of format 1 up to date. Its arrays need no change."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from minidl.layers.renamed import renamed


def upgraded(header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    header = _with_new_names(header)
    header["net"]["probes"] = {}
    if "experiment" in header:
        header["experiment"]["probes"] = {}
    if solver := header.get("solver"):
        solver["best_until"] = solver["iteration"] if _kept_best(solver, arrays) else -1
        solver["figures_given"] = True  # unknown, so they are compared
    return header


def _with_new_names(node: Any) -> Any:
    if isinstance(node, list):
        return [_with_new_names(each) for each in node]
    if not isinstance(node, dict):
        return node
    node = {key: _with_new_names(each) for key, each in node.items()}
    if node.get("module") == "minidl" and "arguments" in node:
        node["class"], node["arguments"] = renamed(node["class"], node["arguments"])
    return node


def _kept_best(solver: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> bool:
    """The memory of KeepBest outlived its use. It was still in use if the run validated and found nothing better."""
    for number, key in enumerate(solver["callbacks"]):
        scores = arrays.get("history/validation/" + key.removeprefix("KeepBest ").rpartition(" ")[0])
        gain, at = (arrays.get(f"callbacks/{number}/{name}") for name in ("gain", "iteration"))
        if key.startswith("KeepBest ") and scores is not None and gain is not None:
            best, *later = scores[arrays["history/validation_iterations"] >= at]
            signs = [sign for sign in (1, -1) if sign * best == gain]  # none if it was scored again on other data
            beaten = signs and all(any(sign * score > gain for score in later) for sign in signs)
            if not beaten and solver.get("options", {}).get("validate_every", True):
                return True
    return False
