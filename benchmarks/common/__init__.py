"""Data, timing, resumable runs and reports that the benchmarks share."""
