"""One module for each question, run as `python -m benchmarks.NAME`."""
