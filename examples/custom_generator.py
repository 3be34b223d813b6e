"""Trains a DCGAN-style generator (Radford et al. 2016). With its package installed, this is also `--model=dcgan`."""

import torch
from torch import Tensor, nn

import aliasfree


@aliasfree.register_family("dcgan")
class DcganConfig(aliasfree.ModuleConfig):
    width: int = 32
    dropout: float = 0.1

    def build_module(self) -> nn.Module:
        return Dcgan(self)


class Dcgan(nn.Module):
    def __init__(self, config: DcganConfig) -> None:
        super().__init__()
        width, size = config.width, (config.img_size[0] // 4, config.img_size[1] // 4)
        self.layers = nn.Sequential(nn.ConvTranspose2d(config.z_dim + config.c_dim, width, size))
        for channels in (width, config.img_channels):
            self.layers.extend([nn.BatchNorm2d(width), nn.ReLU(), nn.Dropout(config.dropout)])
            self.layers.append(nn.ConvTranspose2d(width, channels, 4, stride=2, padding=1))

    def forward(self, z: Tensor, c: Tensor) -> Tensor:
        return self.layers(torch.cat([z, c], dim=1)[..., None, None]).tanh()


if __name__ == "__main__":
    from training import train
    from training.config.presets import get_preset_directory

    data = get_preset_directory() / "fashion-mnist-3k.zip"
    run = train(data, model="dcgan", generator={"width": 48}, cbase=1024, cmax=32, kimg=0.5, metrics="none")
    run.load_model().images(0)[0].save(run.directory / "sample.png")
