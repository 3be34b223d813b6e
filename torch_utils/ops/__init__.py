"""The ops. Each one with a kernel has a package; `runtime` builds, checks and launches all kernels."""
