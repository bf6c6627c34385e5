"""The paper as published: Algorithms 1 and 2, XOR-CD, its games and its comparisons."""
