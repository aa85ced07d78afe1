"""MobileNetV3-Large and a YOLOv8-style detector, in plain PyTorch."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.nn import functional

Activation = Callable[[], nn.Module]
# Kernel, expanded channels, output channels, squeeze-and-excite, activation and stride.
Stage = tuple[int, int, int, bool, Activation, int]
MOBILENET_LARGE: list[Stage] = [
    (3, 16, 16, False, nn.ReLU, 1),
    (3, 64, 24, False, nn.ReLU, 2),
    (3, 72, 24, False, nn.ReLU, 1),
    (5, 72, 40, True, nn.ReLU, 2),
    (5, 120, 40, True, nn.ReLU, 1),
    (5, 120, 40, True, nn.ReLU, 1),
    (3, 240, 80, False, nn.Hardswish, 2),
    (3, 200, 80, False, nn.Hardswish, 1),
    (3, 184, 80, False, nn.Hardswish, 1),
    (3, 184, 80, False, nn.Hardswish, 1),
    (3, 480, 112, True, nn.Hardswish, 1),
    (3, 672, 112, True, nn.Hardswish, 1),
    (5, 672, 160, True, nn.Hardswish, 2),
    (5, 960, 160, True, nn.Hardswish, 1),
    (5, 960, 160, True, nn.Hardswish, 1),
]
MOBILENET_TINY: list[Stage] = [(3, 16, 16, False, nn.ReLU, 1), (5, 42, 22, True, nn.Hardswish, 2)]


def _conv(
    inputs: int,
    outputs: int,
    kernel: int = 1,
    stride: int = 1,
    activation: Activation = nn.SiLU,
    groups: int = 1,
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class _SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        squeezed = -(-channels // 32) * 8
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, squeezed, 1),
            nn.ReLU(),
            nn.Conv2d(squeezed, channels, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.gate(x)


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def mobilenet_v3(stages: Sequence[Stage], hidden: int, classes: int) -> nn.Module:
    layers, channels = [_conv(3, 16, 3, 2, nn.Hardswish)], 16
    for kernel, expanded, outputs, excite, activation, stride in stages:
        block = _Residual if stride == 1 and channels == outputs else nn.Sequential
        layers.append(
            block(
                _conv(channels, expanded, 1, 1, activation)
                if expanded > channels
                else nn.Identity(),
                _conv(expanded, expanded, kernel, stride, activation, groups=expanded),
                _SqueezeExcite(expanded) if excite else nn.Identity(),
                _conv(expanded, outputs, activation=nn.Identity),
            )
        )
        channels = outputs
    return nn.Sequential(
        *layers,
        _conv(channels, 6 * channels, activation=nn.Hardswish),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(6 * channels, hidden),
        nn.Hardswish(),
        nn.Linear(hidden, classes),
    )


class _CrossStage(nn.Module):
    """Half of the channels go through a chain of blocks, and every step's result is kept."""

    def __init__(self, inputs: int, outputs: int, depth: int, residual: bool) -> None:
        super().__init__()
        half, block = outputs // 2, _Residual if residual else nn.Sequential
        self.enter = _conv(inputs, outputs)
        self.chain = nn.ModuleList(
            block(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(depth)
        )
        self.leave = _conv((2 + depth) * half, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.chain:
            parts.append(block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class _PoolPyramid(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter, self.leave = _conv(channels, channels // 2), _conv(2 * channels, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.leave(torch.cat(parts, 1))


class Yolo(nn.Module):
    """`widths` are the channels at strides 2, 4, 8...; the last `levels` of them make predictions.

    The result has a column for each anchor: a box's centre and size, then its class scores.
    """

    def __init__(
        self, widths: Sequence[int], depths: Sequence[int], levels: int, classes: int, bins: int
    ) -> None:
        super().__init__()
        self.bins, self.levels = bins, levels
        self.stem = _conv(3, widths[0], 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_conv(narrow, wide, 3, 2), _CrossStage(wide, wide, depth, True))
            for (narrow, wide), depth in zip(itertools.pairwise(widths), depths, strict=True)
        )
        self.stages[-1].append(_PoolPyramid(widths[-1]))
        pairs = list(itertools.pairwise(widths[-levels:]))
        self.top_down = nn.ModuleList(_CrossStage(a + b, a, 1, False) for a, b in pairs)
        self.shrink = nn.ModuleList(_conv(a, a, 3, 2) for a, _ in pairs)
        self.bottom_up = nn.ModuleList(_CrossStage(a + b, b, 1, False) for a, b in pairs)
        self.boxes, self.scores = (
            nn.ModuleList(
                nn.Sequential(_conv(width, n, 3), _conv(n, n, 3), nn.Conv2d(n, n, 1))
                for width in widths[-levels:]
            )
            for n in (4 * bins, classes)
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        maps = list(itertools.accumulate(self.stages, lambda x, f: f(x), initial=self.stem(image)))
        maps = maps[-self.levels :]
        for i in reversed(range(self.levels - 1)):
            larger = functional.interpolate(maps[i + 1], scale_factor=2.0)
            maps[i] = self.top_down[i](torch.cat([larger, maps[i]], 1))
        for i in range(self.levels - 1):
            maps[i + 1] = self.bottom_up[i](torch.cat([self.shrink[i](maps[i]), maps[i + 1]], 1))
        return torch.cat([self._decode(i, x) for i, x in enumerate(maps)], 2)

    def _decode(self, level: int, x: torch.Tensor) -> torch.Tensor:
        batch, _, height, width = x.shape
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        anchors = torch.stack([columns, rows]).flatten(1) + 0.5
        steps = torch.arange(self.bins, dtype=x.dtype)  # pnnx would store integers' bits as floats.
        chances = self.boxes[level](x).view(batch, 4, self.bins, -1).softmax(2)
        before, after = (chances * steps[:, None]).sum(2).chunk(2, 1)
        boxes = torch.cat([anchors + (after - before) / 2, before + after], 1)
        # Boxes are fractions of the image, so that they do not dwarf the scores in an error figure.
        return torch.cat([boxes / width, self.scores[level](x).flatten(2).sigmoid()], 1)
