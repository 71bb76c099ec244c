"""The pairs among some particles."""

import numpy as np
from jaxtyping import Float


def pair_incidence(count: int) -> Float[np.ndarray, "count pairs"]:
    """1 at each pair's first particle and -1 at its second, in the order of `np.triu_indices`.

    As products with this matrix, the pairs' differences and sums need no gather and no scatter.
    """
    first, second = np.triu_indices(count, 1)
    identity = np.eye(count, dtype=np.float32)
    return identity[:, first] - identity[:, second]
