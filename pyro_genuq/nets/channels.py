"""Fields whose channels come last, or have no axis."""

from typing import Any, Literal

from torch import Tensor, nn

type Place = Literal["first", "last"] | None


class Channels(nn.Module):
    """A network on ``(examples, channels, *grid)``, for data with their channels elsewhere.

    Args:
        net: A network with ``grid_dims``, such as a :class:`ConvNet`.
        inputs: Where an input's channel axis is, or None if it has none.
        outputs: The same for an output.

    Example:
        >>> import torch, pyro_genuq as gq
        >>> Channels(gq.nets.ConvNet(1, 4), inputs="last")(torch.zeros(7, 45, 4)).shape
        torch.Size([7, 45])
    """

    broadcasts = True

    def __init__(self, net: Any, inputs: Place = None, outputs: Place = None) -> None:
        super().__init__()
        if {inputs, outputs} - {"first", "last", None} or not hasattr(net, "grid_dims"):
            raise ValueError(
                f"Channels takes a network with grid_dims, and 'first', 'last' or None for each "
                f"side, not {type(net).__name__}, {inputs!r} and {outputs!r}."
            )
        self.net, self.inputs, self.outputs = net, inputs, outputs
        self.takes_missing = getattr(net, "takes_missing", False)
        self.genuq_weights = [f"net.{name}" for name in getattr(net, "genuq_weights", ())] or None

    def forward(self, u: Tensor) -> Tensor:
        """Move the channels to the front, run the network, and move its channels back."""
        v = self.net(channels_first(u, self.inputs))
        channel = -self.net.grid_dims - 1  # from the end, since draws may come first
        if self.outputs is None:
            return v.squeeze(channel)
        return v.movedim(channel, -1) if self.outputs == "last" else v

    def grid_axes(self) -> tuple[set[int], set[int]]:
        """The grid's axes in one input and in one output."""
        starts = int(self.inputs == "first"), int(self.outputs == "first")
        first, second = (set(range(start, start + self.net.grid_dims)) for start in starts)
        return first, second

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, for model files."""
        return {"net": self.net, "inputs": self.inputs, "outputs": self.outputs}


def channels_first(u: Tensor, place: Place) -> Tensor:
    """``(examples, channels, *grid)``, from examples with their channels in that place."""
    return u[:, None] if place is None else u.movedim(-1, 1) if place == "last" else u
