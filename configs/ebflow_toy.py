"""Dense layers, trained by sliced score matching on the banana.

    flows-train --config=ebflow_toy --workdir=run
    flows-eval likelihood --workdir=run

Cost and score: see docs/science.md.
"""

from ml_collections import ConfigDict

from configs.defaults import defaults


def get_config() -> ConfigDict:
    return defaults(
        steps=5000,
        batch_size=512,
        checkpoint_every=5000,
        sample_every=5000,
        data={"source": "toy:banana"},
        # A deeper or less leaky one puts its mass far from the data, where no score is matched.
        model={"name": "ebflow", "layers": 3, "leak": 0.6},
        optimizer={"learning_rate": 0.01},
    )
