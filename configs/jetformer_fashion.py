"""A JetFormer, with the class names as captions.

Data: full Fashion-MNIST, from Debian's package dataset-fashion-mnist.

    flows-train --config=jetformer_fashion --workdir=run
    flows-eval sample --workdir=run --prompt=Sneaker --guidance=3 --out=sneakers.png
    flows-eval caption --workdir=run

Cost and score: see docs/samples.md.
"""

from ml_collections import ConfigDict

from configs.defaults import fashion


def get_config() -> ConfigDict:
    return fashion("jetformer", steps=4000, learning_rate=4e-3, text_tokens=12)
