"""Loss scaling for fp16, kept on the device."""

import torch
from torch import Tensor

FIRST_SCALE, LARGEST_SCALE = 2.0**15, 2.0**24
STEPS_BEFORE_GROWTH = 500


class LossScaler:
    """Halves the scale after an overflow and doubles it after a calm stretch. Disabled, the scale is 1."""

    def __init__(self, enabled: bool, device: torch.device) -> None:
        self.enabled = enabled
        self.scale = torch.full((), FIRST_SCALE if enabled else 1.0, device=device)
        self.calm_steps = torch.zeros((), device=device)

    @property
    def state(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "calm_steps": self.calm_steps} if self.enabled else {}

    def update(self, finite: Tensor) -> None:
        if self.enabled:
            grow = (self.calm_steps.add_(1).mul_(finite) >= STEPS_BEFORE_GROWTH).float()
            self.scale.mul_((1 + finite) / 2 + grow).clamp_(1.0, LARGEST_SCALE)
            self.calm_steps.mul_(1 - grow)
