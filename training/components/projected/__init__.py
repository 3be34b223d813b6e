"""Discriminators on the features of a frozen, pretrained network (Sauer et al. 2021, "Projected GANs")."""
