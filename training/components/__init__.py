"""The parts of an iteration: data loading, gradients, optimizers, the EMA and augmentation."""
