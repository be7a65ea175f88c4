import pytest
import torch
import torch.nn.functional as F

from examples.cifar10 import data


@pytest.mark.parametrize("padding", [0, 4])
def test_augmentation_makes_every_crop_and_flip_and_nothing_else(padding):
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(1, 256, (32, 32, 3), dtype=torch.uint8, generator=generator)
    padded = F.pad(image, (0, 0, *[padding] * 4))
    shifts = range(2 * padding + 1)
    crops = [padded[top : top + 32, left : left + 32] for top in shifts for left in shifts]
    expected = {view.numpy().tobytes() for crop in crops for view in (crop, crop.flip(1))}
    assert {
        crop.numpy().tobytes() for crop in data.crop_and_flip(image.expand(2000, -1, -1, -1), padding, generator)
    } == expected


def test_standardisation_is_per_image():
    batch = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    batch[0], batch[1] = 77, batch[1] // 4
    x = data.standardise(batch)
    assert x.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(x.mean((1, 2, 3)), torch.zeros(3))
    torch.testing.assert_close(x.std((1, 2, 3), correction=0), torch.tensor([0.0, 1, 1]))


def test_an_epoch_shows_each_image_once_with_its_label():
    split = data.Split(torch.arange(10)[:, None], torch.arange(10))
    images, labels = map(torch.cat, zip(*data.shuffled(split, 3, seed=0), strict=True))
    assert images.flatten().tolist() == labels.tolist() != sorted(labels.tolist())
    assert len(labels) == len(labels.unique()) == 9
