"""Trains with the hinge loss (Lim and Ye 2017). With its package installed, this is also `--loss=hinge`."""

from torch import Tensor

import training


@training.register_loss("hinge")
class HingeLoss(training.AdversarialLoss):
    margin: float = 1

    def compute_generator_loss(self, fake_logits: Tensor, images: Tensor) -> Tensor:
        return -fake_logits

    def compute_discriminator_loss(self, real_logits: Tensor, fake_logits: Tensor) -> Tensor:
        return (self.margin - real_logits).relu() + (self.margin + fake_logits).relu()


if __name__ == "__main__":
    run = training.train(cfg="demo", loss="hinge", loss_settings={"margin": 0.5}, kimg=0.5, metrics="none")
    print(run.read_stats()[-1]["Loss/D/loss"])
