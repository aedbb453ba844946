"""Inference for exported classifiers, without scikit-learn."""

from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from scipy.special import expit

from paperdesk.jit import create_jit_decorator
from paperdesk.market.bars import Floats
from paperdesk.signals.model import Weights

_TREE_ARRAY_NAMES = ("roots", "children", "feature", "threshold", "up")


def predict_up_probability(weights: Weights, features: Floats, device: torch.device) -> Floats:
    if "slopes" in weights:
        totals = features @ weights["slopes"]
    else:
        totals = _sum_leaf_values(weights, features, device)
    if "bias" not in weights:
        return totals / len(weights["roots"])
    probability: Floats = expit(totals + weights["bias"])
    return probability


def _sum_leaf_values(weights: Weights, features: Floats, device: torch.device) -> Floats:
    """Return each row's sum of leaf values over all trees."""
    _validate_trees(weights, features.shape[1])
    # scikit-learn rounds inputs to float32 before it compares them with float64 thresholds.
    inputs = np.ascontiguousarray(features.astype(np.float32), dtype=np.float64)
    arrays = [inputs, *(weights[name] for name in _TREE_ARRAY_NAMES)]
    depth = int(weights["depth"][0])
    if _should_use_tensors(device):
        return _traverse_with_tensors(depth, *(torch.tensor(array, device=device) for array in arrays))
    totals: Floats = _traverse_on_cpu(depth, *arrays)
    return totals


def _validate_trees(weights: Weights, feature_count: int) -> None:
    """Raise ValueError for invalid trees.

    Traversal has no bounds checks, so an invalid index would crash the process or the CUDA context.
    """
    node_count = len(weights["up"])
    shapes = [weights[name].shape for name in ("children", "feature", "threshold")]
    limits = {"roots": node_count, "children": node_count, "feature": feature_count}
    if shapes != [(node_count, 2), (node_count,), (node_count,)] or not all(
        0 <= weights[name].min() <= weights[name].max() < limit for name, limit in limits.items()
    ):
        raise ValueError(
            f"the stored trees are damaged: an array shape or an index does not fit {node_count} nodes "
            f"and {feature_count} features"
        )


def _should_use_tensors(device: torch.device) -> bool:
    return device.type != "cpu"


# Reference counting on the array arguments would take ten times as long as the function body.
@register_jitable(_nrt=False, forceinline=True)  # type: ignore[untyped-decorator]
def _select_child(inputs: Any, row: Any, node: Any, children: Any, feature: Any, threshold: Any) -> Any:
    """Return the next node. `row` and `node` are both scalars or both tensors."""
    return children[node, (inputs[row, feature[node]] > threshold[node]) * 1]


def _traverse_with_tensors(depth: int, *tensors: torch.Tensor) -> Floats:
    inputs, roots, children, feature, threshold, leaf_values = tensors
    rows = torch.arange(len(inputs), device=inputs.device)[:, None]
    nodes = roots.expand(len(inputs), -1).long()
    children, feature = children.long(), feature.long()
    for _ in range(depth):
        nodes = _select_child(inputs, rows, nodes, children, feature, threshold)
    return leaf_values[nodes].double().sum(dim=1).cpu().numpy()


@create_jit_decorator(nogil=True)
def _traverse_on_cpu(
    depth: int, inputs: Floats, roots: Any, children: Any, feature: Any, threshold: Floats, leaf_values: Any
) -> Floats:
    totals = np.zeros(len(inputs))
    nodes = np.empty(len(inputs), np.uint32)
    all_rows = np.arange(len(inputs)).astype(np.uint32)
    for root in roots:
        nodes[:] = root
        active_rows = all_rows.copy()
        active_count = len(inputs)
        # Traversing level by level avoids data dependencies between rows and branch mispredictions.
        for _ in range(depth):
            remaining_count = 0
            for index in range(active_count):
                row = active_rows[index]
                node = nodes[row]
                nodes[row] = _select_child(inputs, row, node, children, feature, threshold)
                active_rows[remaining_count] = row
                remaining_count += nodes[row] != node
            active_count = remaining_count
        for row in range(len(inputs)):
            totals[row] += leaf_values[nodes[row]]
    return totals
