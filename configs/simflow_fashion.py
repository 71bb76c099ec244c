"""A class-conditional SimFlow, with 7x7x4 latents.

Data: full Fashion-MNIST, from Debian's package dataset-fashion-mnist.

    flows-train --config=simflow_fashion --workdir=runs/simflow_fashion

Cost and score: see docs/samples.md.
"""

from ml_collections import ConfigDict

from configs.defaults import fashion


def get_config() -> ConfigDict:
    config = fashion("simflow", steps=4000, learning_rate=3e-3)
    config.sample.guidance = 1.0
    return config
