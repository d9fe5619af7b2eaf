"""A plug-in with which each process writes down its routers' buffers after every step."""

from safetensors.torch import save_file

from gluetune.core import distributed
from gluetune.extend import Options, Part, Spec, register


class WitnessOptions(Options):
    folder: str = ""


class Witness(Part):
    def after(self, model, clock, forget):
        buffers = {name: buffer for name, buffer in model.named_buffers() if ".router." in name}
        save_file(
            buffers, f"{self.options.folder}/{clock.step}-{distributed.rank()}-of-{distributed.world_size()}"
        )


register(Spec(name="witness", slot="term", build=Witness, options=WitnessOptions))
