"""The quantile regression loss of TQC and QR-DQN."""

import torch
from torch import Tensor


def quantile_huber(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Return the mean loss over each row's pairs of a quantile and a target.

    `quantiles` are (batch, networks, quantiles), at evenly spaced levels, and `targets` are
    (batch, targets). The pairs far outnumber all else in an update, so autograd never sees them:
    the gradient, which is for `quantiles` alone, comes in closed form.
    """
    fixed = quantiles.detach()
    targets = targets.detach()[:, None, :]
    count = fixed.shape[-1]
    levels = (torch.arange(count, device=fixed.device, dtype=fixed.dtype) + 0.5) / count

    errors = targets[:, :, None, :] - fixed[..., None]  # (batch, networks, quantiles, targets)
    slopes = errors.clamp(-1, 1)
    # A positive slope times the quantile's level, and a negative one times the rest of 1.
    weighted = slopes.abs().mul_(levels[:, None] - 0.5).add_(slopes, alpha=0.5)
    total = torch.dot(weighted.flatten(), errors.sub_(slopes, alpha=0.5).flatten())

    # Clamping would hide an infinite error, for which autograd gives a NaN.
    nan_unless_finite = 0 * (targets.sum(-1, keepdim=True) + fixed)
    gradient = nan_unless_finite - weighted.sum(-1)
    zero_with_gradient = ((quantiles - fixed) * gradient).sum()
    return (total + zero_with_gradient) / errors.numel()
