"""The cost of a folder of images, by its size: python -m benchmarks.reading."""

import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import resident_peak
from flows.data.batches import training_batches
from flows.data.images.options import ImageOptions
from flows.data.sources import open_source

BATCH_SIZE = 50


def write_photos(folder: Path, count: int) -> None:
    """Smooth pictures, because pure noise decodes much more slowly than a photo."""
    random = np.random.default_rng(0)
    for index in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8))
        coarse.resize((160, 120)).save(folder / f"{index}.jpg")


def read(folder: str) -> tuple[float, float, float]:
    """CPU seconds to open the folder and to read one epoch, and the peak memory in MB."""
    began = time.process_time()
    train = open_source(folder, ImageOptions(size=64)).train
    opened, steps = time.process_time(), len(train) // BATCH_SIZE
    for _ in training_batches(train, seed=0, start=0, stop=steps, batch_size=BATCH_SIZE):
        pass
    return opened - began, time.process_time() - opened, resident_peak()


def main() -> None:
    print("| Images | Opening, CPU seconds | One epoch, CPU seconds | Peak memory, MB |")
    print("|---" * 4 + "|")
    for count in (500, 5000):
        # A process for each size, so that each has its own peak.
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, context.Pool(1) as pool:
            write_photos(Path(folder), count)
            opening, epoch, peak = pool.apply(read, (folder,))
        print(f"| {count:,} | {opening:.2f} | {epoch:.2f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
