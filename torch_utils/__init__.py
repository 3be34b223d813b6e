"""PyTorch building blocks that know nothing of GANs: ops, devices and precision."""
