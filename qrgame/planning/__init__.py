"""From an organiser's wishes to rewards that can be posted and defended."""
