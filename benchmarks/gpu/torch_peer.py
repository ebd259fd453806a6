"""One measurement: `torch_peer CAMVID CROP BATCH SECONDS` prints the seconds that a crop takes.

It trains segmentation_models.pytorch's U-Net as a careful user would: decoded pixels in memory, a
loader process for each core, our augmentation's kinds of change, bfloat16 and channels last.
"""

from __future__ import annotations

import json
import os
import random
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import segmentation_models_pytorch as smp
import torch

CLASSES = VOID = 11


class Crops(torch.utils.data.Dataset):
    """Random windows of CamVid's training pairs, scaled, mirrored and recoloured."""

    def __init__(self, root: Path, side: int) -> None:
        images, masks = (sorted((root / name).iterdir()) for name in ("train", "trainannot"))
        self._pairs = [
            (cv2.imread(str(image)), cv2.imread(str(mask), cv2.IMREAD_GRAYSCALE))
            for image, mask in zip(images, masks, strict=True)
        ]
        self._side = side

    def __len__(self) -> int:
        return 10**7

    def __getitem__(self, _: int) -> tuple[np.ndarray, np.ndarray]:
        image, mask = random.choice(self._pairs)
        covered = round(self._side * random.uniform(0.8, 1.25))
        top, left = (random.randint(0, length - covered) for length in mask.shape)
        window, size = np.s_[top : top + covered, left : left + covered], (self._side,) * 2
        image = cv2.resize(image[window], size)
        mask = cv2.resize(mask[window], size, interpolation=cv2.INTER_NEAREST)
        if random.random() < 0.5:
            image, mask = cv2.flip(image, 1), cv2.flip(mask, 1)
        contrast, shift = random.uniform(0.85, 1.15), random.uniform(-15, 15)
        return cv2.addWeighted(image, contrast, image, 0, shift), mask


def measure(root: str, side: int, batch_size: int, seconds: float) -> float:
    cv2.setNumThreads(0)
    torch.backends.cudnn.benchmark = True
    is_gpu = torch.cuda.is_available()
    device = "cuda" if is_gpu else "cpu"
    model = smp.Unet("resnet18", encoder_weights=None, classes=CLASSES)
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=is_gpu)
    dice = smp.losses.DiceLoss("multiclass", ignore_index=VOID)
    workers = min(os.cpu_count() or 1, 16)
    crops = Crops(Path(root), side)
    batches = iter(
        torch.utils.data.DataLoader(crops, batch_size, num_workers=workers, pin_memory=is_gpu)
    )

    def train(steps: int) -> None:
        for _ in range(steps):
            images, masks = (each.to(device, non_blocking=True) for each in next(batches))
            with torch.autocast(device, torch.bfloat16, enabled=is_gpu):
                logits = model((images.permute(0, 3, 1, 2) - 110.0) / 75).float()
            loss = torch.nn.functional.cross_entropy(logits, masks.long(), ignore_index=VOID)
            loss = loss + dice(logits.contiguous(), masks.long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # Waits for the device.

    train(20)
    steps, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        train(20)
        steps += 20
    return (time.perf_counter() - start) / steps / batch_size


if __name__ == "__main__":
    folder, crop, batch, duration = sys.argv[1:]
    print(json.dumps({"seconds": measure(folder, int(crop), int(batch), float(duration))}))
