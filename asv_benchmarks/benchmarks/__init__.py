"""Benchmarks for asv. A ratio always comes from timing both sides in turn, in one process."""
