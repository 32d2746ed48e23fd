"""Modules whose tensors take their shapes from data."""

from typing import Any, ClassVar

from torch import Tensor, nn


class Resizable(nn.Module):
    """A module whose tensors start empty and are filled later, by data or by a state dict.

    Parameters keep their identity when filled, so an optimiser made beforehand still trains them.
    """

    elastic: ClassVar[bool] = False  # whether a state dict may also resize a filled parameter

    def fill(self, **values: Tensor) -> None:
        """Replace the named parameters' or buffers' contents, whatever their shapes."""
        for name, value in values.items():
            if name in self._parameters:
                getattr(self, name).data = value
            else:
                setattr(self, name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, own in (*self._parameters.items(), *self._buffers.items()):
            saved = state_dict.get(prefix + name)
            if own is not None and saved is not None and name in self._buffers:
                self.fill(**{name: saved.to(own.device, copy=True)})
            elif own is not None and saved is not None and (self.elastic or own.numel() == 0):
                self.fill(**{name: own.new_empty(saved.shape)})
        super()._load_from_state_dict(state_dict, prefix, *args)
