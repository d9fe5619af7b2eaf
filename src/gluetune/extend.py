"""What a plug-in needs. A file given to `--plugin` defines a `Part` or a `Step`, and calls `register`."""

from gluetune.core.axes import Part, Step
from gluetune.core.model import Model
from gluetune.core.passes import Clock, Pass, Site, Where
from gluetune.methods.catalog import register
from gluetune.recipes.spec import Options, Rate, Spec

__all__ = ["Clock", "Model", "Options", "Part", "Pass", "Rate", "Site", "Spec", "Step", "Where", "register"]
