"""`pytest --seed-shift N`: every generator, the tests' or the product's, starts somewhere else."""

import os


def shift_seeds():
    import numpy as np

    make = np.random.default_rng
    if hasattr(make, "shifted"):
        return

    def default_rng(seed=None):
        shift = int(os.environ.get("SEED_SHIFT", 0))
        if not shift or seed is None or isinstance(seed, np.random.Generator):
            return make(seed)
        if not isinstance(seed, np.random.SeedSequence):
            seed = np.random.SeedSequence(seed)
        return make(np.random.SeedSequence([shift, *map(int, seed.generate_state(4))]))

    default_rng.shifted = True
    np.random.default_rng = default_rng


if __name__ == "sitecustomize" and "SEED_SHIFT" in os.environ:
    shift_seeds()
