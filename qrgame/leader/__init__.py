"""The leader's side: the objective, the optimisers and the bound on what is left to gain."""
