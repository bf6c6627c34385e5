"""The files that qrgame reads and writes."""
