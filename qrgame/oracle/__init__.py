"""The NP oracle: queries about a choice model, and membership of a custom block."""
