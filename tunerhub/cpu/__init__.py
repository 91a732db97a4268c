"""The host's memory, and what makes training on a CPU faster or smaller. docs/benchmarks.md has each one's gain."""
