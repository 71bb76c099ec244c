"""Two dense layers, trained by sliced score matching.

Data: full Fashion-MNIST, from Debian's package dataset-fashion-mnist.

    flows-train --config=ebflow_fashion --workdir=run
    flows-eval likelihood --workdir=run

Cost and score: see docs/science.md.
"""

from ml_collections import ConfigDict

from configs.defaults import fashion


def get_config() -> ConfigDict:
    config = fashion("ebflow", steps=1500, learning_rate=1e-3)
    config.batch_size = 100
    return config
