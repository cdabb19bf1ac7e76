"""Modules written for 0.1.0, whose own attributes have the names of later settings. Their pickles name this file."""

import torch
from torch import nn

import tritongru


class Flagged(tritongru.GRU):
    def __init__(self):
        super().__init__(3, 4)
        self.layer_norm, self.norm_eps, self.groups, self.recurrent_dropout = True, 0.1, 2, 0.5

    def forward(self, x):
        h = super().forward(x)[1] * (1 - self.recurrent_dropout)
        return nn.functional.group_norm(h[0], self.groups, eps=self.norm_eps) if self.layer_norm else h


class Normed(tritongru.GRUCell):
    def __init__(self):
        super().__init__(3, 4, reset_after=False)
        self.layer_norm, self.norm_eps = nn.LayerNorm(4), nn.Parameter(torch.rand(()))
        self.register_buffer("groups", torch.rand(4))

    def forward(self, x, hx):
        return self.layer_norm(super().forward(x, hx)) * self.groups + self.norm_eps


class Optional(tritongru.GRU):
    def forward(self, x):
        output = super().forward(x)[0]
        return self.layer_norm(output) if hasattr(self, "layer_norm") else output


def annotated():
    module = nn.GRU(3, 4)
    module.layer_norm, module.norm_eps, module.groups, module.recurrent_dropout = nn.LayerNorm(4), None, ["a"], 0.5
    return tritongru.convert(module)


OWNERS = {
    "layer-flagged": Flagged,
    "cell-textbook-normed": Normed,
    "layer-optional": lambda: Optional(3, 4),
    "layer-annotated": annotated,
}
