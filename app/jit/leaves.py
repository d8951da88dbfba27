"""Find the parameters that a loss depends on."""

from torch import Tensor


def leaves_of(loss: Tensor) -> list[Tensor]:
    """List the tensors whose `.grad` the loss's `backward` would add to."""
    if loss.grad_fn is None:
        return [loss] if loss.requires_grad else []
    nodes = [loss.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if hasattr(node, "variable")]
