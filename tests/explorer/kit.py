"""A small model with modules, a shared layer and a weight whose digits are easy to find."""

import torch
from tvm import relax

SECRET = 0.7316425
WIDE = 192  # every target's panels divide it, so no weight is padded


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(32, WIDE), torch.nn.Linear(WIDE, 32)
        self.norm = torch.nn.LayerNorm(32)
        torch.nn.init.constant_(self.up.bias, SECRET)

    def forward(self, x):
        hidden = torch.nn.functional.gelu(self.up(x))
        return self.norm(x + self.down(hidden))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return torch.softmax(x, -1)


def example():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(8, 32),)


@relax.transform.function_pass(opt_level=0, name="Broken")
def broken_pass(function, module, context):
    raise ValueError("no such pattern")
