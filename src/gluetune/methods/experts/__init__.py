"""Feed-forward blocks that become mixtures of experts."""

SPECS = ()
