"""A plug-in with which each process writes down its routers' buffers after every step."""

from safetensors.torch import save_file

from gluetune.core import team
from gluetune.extend import Options, Part, Spec, register


class WitnessOptions(Options):
    folder: str = ""


class Witness(Part):
    def after(self, model, clock, forget):
        buffers = {name: own for name, own in model.named_buffers() if ".router." in name}
        save_file(buffers, f"{self.options.folder}/{clock.step}-{team.rank()}-of-{team.size()}")


register(Spec(name="witness", slot="term", build=Witness, options=WitnessOptions))
