"""A leader's best rewards when followers choose, noisily, among exponentially many sets."""
