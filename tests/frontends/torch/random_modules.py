"""Writes random modules with views, in-place writes, branches on sizes and state in containers.

Each statement is tried on real tensors as it is drawn, so a module runs on its example.
"""

import contextlib
import random
import textwrap
from dataclasses import dataclass

import torch

VIEWS = [
    "{a}.transpose(0, -1)",
    "{a}.mT",
    "{a}[1:]",
    "{a}[..., ::2]",
    "{a}[..., :2]",
    "{a}[-2:]",
    "{a}[0]",
    "{a}[..., -1]",
    "{a}[None]",
    "{a}.detach()",
    "{a}.reshape(-1)",
    "{a}.flatten(-2)",
    "{a}.contiguous()",
    "{a}.mT.contiguous()",
    "{a}.to(memory_format=torch.contiguous_format)",
    "{a}.float()",
    "{a}.unfold(-1, 2, 2)",
    "{a}.unfold(-1, 2, 1)[..., 0]",
    "{a}.diagonal()",
    "{a}.chunk(2, -1)[1]",
    "{a}.unbind(-1)[0]",
    "{a}.expand(2, *{a}.shape)[1]",
    "torch.einsum('...ij->...ji', {a})",
    "torch.meshgrid({a}.select(0, 0), torch.ones(2), indexing='ij')[0][:, 1]",
    "torch.atleast_2d({a})",
    "torch.nn.functional.dropout({a}, 0.5, False)",
]
FRESH = ["{a} * 2", "{a}.clone()", "{a} + {b}.sum()", "{a}.cumsum(0)", "{a} - {b}", "{a}.abs()"]
WRITES = [
    "{a}.mul_(2)",
    "{a}[...] += 1",
    "{a}.neg_()",
    "{a}.add_({b}.sum())",
    "{a}[0] = 3",
    "{a}[..., 1:].zero_()",
    "{a}.clamp_(-2, 3)",
    "{a}.copy_({a}.flip(-1))",
    "{a}.masked_fill_({a} > 1, -1)",
    "torch.mul({a}.clone(), 3, out={a})",
]
CONDITIONS = [
    "n == 1",
    "n > 1",
    "n % 2 == 0",
    "(n + 3) // 4 == 1",
    "n - m == 0",
    "n > m",
    "n * 2 < 9",
    "max(n, 2) == 2",
    "x.numel() > 30",
    "self.calls % 2 == 0",
    "self.calls > 1",
]
# How a module holds a tensor of four elements, and the name by which it reaches it.
PLACES = [
    ("self.register_buffer('kept', {t})", "self.kept"),
    ("self.plain = {t}", "self.plain"),
    ("self.items = [None, {t}]", "self.items[1]"),
    ("self.table = {{'inner': [{t}]}}", "self.table['inner'][0]"),
    ("self.helper = types.SimpleNamespace(value={t})", "self.helper.value"),
    ("self.pair = ({t}, 1)", "self.pair[0]"),
    ("self.one = {t}; self.register_buffer('two', self.one)", "self.one"),
]
LAYOUTS = ("contiguous", "reversed", "rotated", "gapped")
_SOURCE = """\
import types
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.last, self.past = 0, None, torch.zeros(0)
{places}

    def forward(self, x, y):
        n, m = x.shape[0], y.shape[0]
{body}
"""


def tensor(shape, layout, seed):
    """Small whole numbers, whose sums are exact."""
    values = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).float()
    axes = list(range(len(shape)))
    order = {"reversed": axes[::-1], "rotated": [0, *axes[2:], 1][: len(axes)]}.get(layout, axes)
    wider = [*shape[:-1], shape[-1] + 2 * (layout == "gapped")]
    return torch.empty_permuted(wider, order)[..., : shape[-1]].copy_(values)


@dataclass(frozen=True)
class Call:
    rows: tuple[int, int]
    layout: str
    seed: int


@dataclass(frozen=True)
class Sample:
    source: str
    inner: tuple[int, ...]  # the sizes of x after its first
    is_dynamic: bool
    calls: list[Call]  # the first is the example

    def module(self):
        names = {}
        exec(self.source, names)
        return names["Net"]().eval()

    def inputs(self, call):
        x = tensor((call.rows[0], *self.inner), call.layout, call.seed)
        return x, tensor((call.rows[1], 4), "contiguous", call.seed + 1)


class _Writer:
    def __init__(self, rng, inner, example, is_dynamic):
        self.rng, self.lines, self.names = rng, [], ["x", "y"]
        self.places = rng.sample(PLACES, rng.choice((0, 0, 1, 2)))
        self.names += [name for _, name in self.places]
        self._rest, self._example = (inner, is_dynamic, [example]), example

    def sample(self, lines):
        places = (make.format(t="torch.arange(4.0)") for make, _ in self.places)
        parts = (textwrap.indent("\n".join(x), " " * 8) for x in (places, lines))
        return Sample(_SOURCE.format(places=next(parts), body=next(parts)), *self._rest)

    def add(self, *lines):
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            trial = self.sample([*self.lines, *lines])
            trial.module()(*trial.inputs(self._example))
            self.lines += lines
            return True
        return False

    def filled(self, templates):
        recent = self.rng.choice(self.names[-2:] if self.rng.random() < 0.5 else self.names)
        return self.rng.choice(templates).format(a=recent, b=self.rng.choice(self.names))

    def value(self):
        name = f"v{len(self.names)}"
        if self.add(f"{name} = {self.filled(VIEWS if self.rng.random() < 0.7 else FRESH)}"):
            self.names.append(name)

    def write(self):
        self.add(self.filled(WRITES))

    def branch(self):
        sides = self.filled(WRITES), self.filled([*WRITES, "pass"])
        self.add(
            f"if {self.rng.choice(CONDITIONS)}:", f"    {sides[0]}", "else:", f"    {sides[1]}"
        )

    def state(self):
        total = self.filled(["{a}.sum()"])
        choices = [
            ("self.calls += 1", "y = y + self.calls"),
            ("self.calls += n", "y = y - self.calls"),
            (
                "y = y if self.last is None else y + self.last.sum()",
                self.filled(["self.last = {a} + 1"]),
            ),
            (f"self.past = torch.cat([self.past, {total}[None]])", "y = y + self.past.sum()"),
        ]
        for _, name in self.places:
            is_pair = "pair" in name
            new = f"self.pair = ({name} - {total}, 1)" if is_pair else f"{name} = {name} - {total}"
            choices += [(new,)] * 2
        self.add(*self.rng.choice(choices))


def draw(seed):
    rng = random.Random(seed)
    inner, is_dynamic = rng.choice([(4,), (4,), (3, 4)]), rng.random() < 0.4
    example = Call((rng.choice((1, 3, 4, 6)), rng.choice((2, 3))), rng.choice(LAYOUTS), seed)
    writer = _Writer(rng, inner, example, is_dynamic)
    steps = [writer.value, writer.write, writer.branch, writer.state]
    for step in rng.choices(steps, (6, 3, 1.5 if is_dynamic else 0.3, 1), k=rng.randint(3, 7)):
        step()
    results = rng.sample(writer.names, min(3, len(writer.names)))
    sample = writer.sample([*writer.lines, f"return {', '.join(f'{x} * 1' for x in results)}"])
    for number in range(1, 8):
        rows = (rng.choice((1, 2, 3, 4, 5, 9)), rng.randint(1, 4)) if is_dynamic else example.rows
        layout = example.layout if rng.random() < 0.7 else rng.choice(LAYOUTS)
        sample.calls.append(Call(rows, layout, seed + 2 * number))
    return sample
