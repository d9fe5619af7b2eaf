"""Notice when a plug-in has hooked, patched or replaced a module inside a transformer's blocks."""

from torch import nn

from gluetune.backbones.matmul import kernel_of

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class AsBuilt:
    """Remembers the modules of a list of blocks.

    A native block skips most of those modules, and compiled blocks share one graph, so either would ignore
    a change. The check runs in every pass, because a hook may last for only one.
    """

    def __init__(self, blocks: nn.Module) -> None:
        self._modules = list(blocks.modules())
        self._children = [module._modules for module in self._modules]
        self._first_children = [dict(children) for children in self._children]
        # A block's own hooks run around whatever stands in for its `forward`.
        inner = (module for block in blocks.children() for module in block.modules() if module is not block)
        self._hooks = [getattr(module, kind) for module in inner for kind in _HOOKS]

    def holds(self) -> bool:
        """Return whether the blocks have the same modules, with no hook and no `forward` of a plug-in."""
        patched = (module for module in self._modules if "forward" in module.__dict__)
        hooks = (hook for table in filter(None, self._hooks) for hook in table.values())
        return (
            self._children == self._first_children
            and all(module.forward is kernel_of(module) for module in patched)
            # Once it has been asked for hidden states, transformers leaves hooks that only record.
            and all(getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
        )
