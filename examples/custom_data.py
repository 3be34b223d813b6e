"""Trains a conditional model on a `torch.utils.data.Dataset`, and measures it against the same data."""

import random

from PIL import Image, ImageDraw
from torch.utils.data import Dataset

import metrics
import training


class Shapes(Dataset):
    """Each read draws another position. Exact resume still holds, as the global generators are seeded for each."""

    classes = ("disc", "square")

    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        image, label = Image.new("L", (16, 16)), index % 2
        x, y = random.randint(1, 6), random.randint(1, 6)
        draw = ImageDraw.Draw(image)
        (draw.ellipse, draw.rectangle)[label]((x, y, x + 8, y + 8), fill=255)
        return image, label


if __name__ == "__main__":
    run = training.train(Shapes(), cfg="demo", cond=True, kimg=0.5, metrics="none")
    model = run.load_model()
    model.images(0, label="disc")[0].save(run.directory / "disc.png")
    print(metrics.evaluate("fd_pixels", model.G, data=Shapes(), num=100)["results"])
