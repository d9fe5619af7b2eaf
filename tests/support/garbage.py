"""Finding tensors that only the garbage collector can free.

The collector counts objects and not bytes, so in a long run such tensors pile up by the gigabyte.
"""

import gc
from contextlib import ExitStack, contextmanager

import torch

from tests.support.runs import after_step


@contextmanager
def tensors_left_in_cycles():
    """Give a list that, after the block, has the shapes of the tensors that it left in reference cycles."""
    shapes = []
    gc.disable()
    gc.freeze()  # The collection then looks only at the block's objects.
    try:
        yield shapes
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        shapes += [tuple(each.shape) for each in gc.garbage if issubclass(type(each), torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()
        gc.enable()


def tensors_left_by_steps(train):
    """Call `train`, and return the shapes of the tensors that its second and third steps leave in cycles."""
    found, ended = [], []
    with ExitStack() as watch:

        def begin(_model):
            if not found:
                found.append(watch.enter_context(tensors_left_in_cycles()))

        with after_step(1, begin), after_step(3, lambda _model: ended.append(watch.close())):
            train()
    assert ended, "The run took fewer than three steps."
    return found[0]
