"""Progress bars, prefetching, figures and shell commands."""
