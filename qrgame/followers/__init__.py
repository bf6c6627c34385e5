"""The crowd under given rewards: the one loop over its types, and all that asks about them."""
