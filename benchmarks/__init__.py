"""Speed comparisons with other programs on identical input. See docs/performance.md."""
