"""The augmentation pipelines. All give normalised float images, [B, 3, size, size]."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from PIL import Image
from timm.data import Mixup, create_transform
from timm.data.auto_augment import rand_augment_transform
from timm.data.random_erasing import RandomErasing
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, one_hot
from torchvision import transforms

from bplat.card import Card, Geometry
from bplat.images.fit import fit
from bplat.training.recipe import Recipe

RAND_AUGMENT = "rand-m9-mstd0.5-inc1"
GEOMETRIC = ["Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel"]
SMALL = 32  # px; up to here DeiT's random resized crop gives way to a padded crop


def light(images: Tensor, flipped: Tensor, recipe: Recipe, card: Card) -> Tensor:
    """The `fast` recipe's: a whole uint8 batch [B, size, size, 3] at once, on the device that holds it."""
    count, size, device = len(images), card.size, images.device
    reach = round(recipe.shift * size)
    places = torch.arange(size, device=device) + torch.randint(-reach, reach + 1, (2, count, 1), device=device)
    rows, columns = (size - 1) - ((size - 1) - places.abs()).abs()  # reflected at the edges
    if recipe.flip:
        columns = torch.where(flipped[:, None], columns.flip(1), columns)
    x = images[torch.arange(count, device=device)[:, None, None], rows[:, :, None], columns[:, None, :]] / 255
    return _recoloured(x, recipe, card)


def random_crops(flipped: Tensor, recipe: Recipe) -> Tensor:
    """For `cropped`: one affine map for each image, [B, 2, 3]."""
    side, x, y = torch.rand(3, len(flipped), device=flipped.device)
    side = recipe.crop + side * (1 - recipe.crop)
    x, y = (2 * x - 1) * (1 - side), (2 * y - 1) * (1 - side)
    width = torch.where(flipped, -side, side) if recipe.flip else side
    zero = torch.zeros_like(side)
    return torch.stack([width, zero, x, zero, side, y], 1).view(-1, 2, 3)


def cropped(x: Tensor, crops: Tensor, size: int) -> Tensor:
    """The same crops fit a batch of images and a batch of their feature maps, both [B, C, side, side]."""
    places = affine_grid(crops, [len(x), x.shape[1], size, size], align_corners=False)
    return grid_sample(x, places, padding_mode="border", align_corners=False)


def light_crops(images: Tensor, crops: Tensor, size: int, recipe: Recipe, card: Card) -> Tensor:
    """As `light`, with crops of larger images in place of shifts."""
    return _recoloured(cropped(images.permute(0, 3, 1, 2) / 255, crops, size).permute(0, 2, 3, 1), recipe, card)


def _recoloured(x: Tensor, recipe: Recipe, card: Card) -> Tensor:
    """From values in 0 to 1, [B, size, size, 3]: colour jitter, normalisation and random erasing."""
    if recipe.color:
        brightness, contrast, saturation = 1 + recipe.color * (2 * torch.rand(3, len(x), 1, 1, 1, device=x.device) - 1)
        x = x.mean(3, keepdim=True).lerp(x, saturation)
        x = (x.mean((1, 2, 3), keepdim=True).lerp(x, contrast) * brightness).clamp(0, 1)
    x = normalise(x, card)
    return RandomErasing(recipe.erase, mode="pixel", device=x.device)(x) if recipe.erase else x


def normalise(x: Tensor, card: Card) -> Tensor:
    return ((x - _constant(tuple(card.mean), x.device)) / _constant(tuple(card.std), x.device)).permute(0, 3, 1, 2)


@cache
def _constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Made once, since copying a list to a GPU waits for it."""
    return torch.tensor(values, dtype=torch.float32, device=device)


def deit(recipe: Recipe, card: Card) -> Callable[[Image.Image], Tensor]:
    """The paper's: one image at a time, from timm's parts."""
    pipeline = create_transform(
        card.size,
        is_training=True,
        hflip=0.5 if recipe.flip else 0.0,
        auto_augment=RAND_AUGMENT,
        interpolation="bicubic",
        mean=tuple(card.mean),
        std=tuple(card.std),
        re_prob=recipe.erase,
        re_mode="pixel",
    )
    steps = pipeline.transforms
    random_crop = card.size > SMALL and recipe.shift > 0
    if not random_crop:
        square = transforms.Resize((card.size, card.size), transforms.InterpolationMode.BICUBIC)
        steps[0] = transforms.Compose([square, transforms.RandomCrop(card.size, round(recipe.shift * card.size))])
    if recipe.square_first and (card.resize != "crop" or not random_crop):
        steps[0] = transforms.Compose([partial(_squared, card.geometry), steps[0]])
    if not recipe.color:
        at = 2 if recipe.flip else 1
        steps[at] = rand_augment_transform(RAND_AUGMENT, steps[at].ops[0].hparams, GEOMETRIC)
    return pipeline


def _squared(geometry: Geometry, image: Image.Image) -> Image.Image:
    """Made square as a served image is, but as sharp as it came, since a crop may follow."""
    return Image.fromarray(fit(image, replace(geometry, size=max(geometry.size, min(image.size)))))


def mix(images: Tensor, labels: Tensor, recipe: Recipe, classes: int) -> tuple[Tensor, Tensor]:
    """Images and their soft targets, after mixup or cutmix if the recipe has them, and label smoothing."""
    if recipe.mixup or recipe.cutmix:
        even = len(images) // 2 * 2  # timm mixes pairs
        mixer = Mixup(recipe.mixup, recipe.cutmix, label_smoothing=recipe.smoothing, num_classes=classes)
        return mixer(images[:even], labels[:even])
    return images, smoothed(labels, recipe, classes)


def smoothed(labels: Tensor, recipe: Recipe, classes: int) -> Tensor:
    return one_hot(labels, classes) * (1 - recipe.smoothing) + recipe.smoothing / classes
