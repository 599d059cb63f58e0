"""BPLAT from a pretrained ViT of its width and depth: converted to imitate it, then distilled from it.

Student and parent share a residual stream, so every sublayer of the student has a target of its own.
"""

import threading
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, smooth_l1_loss

from bplat.progress import note
from bplat.training import augment
from bplat.training.batches import Batches, reseed
from bplat.training.calibrate import sample_of_each_class
from bplat.training.inherit.convert import convert
from bplat.training.inherit.parent import Parent, Streams
from bplat.training.inherit.regression import regress
from bplat.training.modes.frozen import Head, fit_classifier
from bplat.training.modes.supervised import Objective, Supervised, mixed_precision
from bplat.training.processes import Processes
from bplat.training.run.folder import RunProgress
from bplat.training.setup.splits import UNLABELLED
from bplat.training.setup.start import Setup

CONVERSION_TOKENS = 16_384  # that each layer is fitted on
FEWEST_CONVERSION_IMAGES = 128
CLASSIFIER_IMAGES = 1000  # that the two classifiers are fitted on, or ten a class if that is more
CHUNK = 16  # images at a time
EMBEDDING = 0.3  # the weight of the parent's embedding in the loss, beside its streams
PARENTS_SHARE = 0.5  # of a labelled image's target


@dataclass
class InheritedBatches(Batches):
    """Images, their labels, the parent's streams and embeddings for those very images, and the step's forcing."""

    parent: Parent
    size: int  # of the student's input

    def from_step(self, first: int) -> Generator[tuple[Tensor, ...], None, None]:
        forced_steps = min(self.recipe.forced_steps, self.recipe.epochs * self.per_epoch / 2)
        for step, batch in enumerate(super().from_step(first), first):
            forcing = max(0.0, 1 - step / forced_steps) ** 2
            yield *batch, self.processes.send(torch.tensor(forcing))

    def augmented(self, images: Tensor, indices: Tensor, epoch: int) -> tuple[Tensor, ...]:
        send, card = self.processes.send, self.split.card
        flipped = send(self.flipped(indices, epoch))
        if self.size <= augment.SMALL:  # resampling would blur what little detail there is
            images = augment.light(images, flipped, self.recipe, card)
        else:
            crops = augment.random_crops(flipped, self.recipe)
            images = augment.light_crops(images, crops, self.size, self.recipe, card)
        half = mixed_precision(self.recipe, images.device, self.parent.model)
        with torch.autocast(images.device.type, half, enabled=half is not None):
            return images, send(self.split.labels[indices]), *self.parent.outputs(images)


class InheritedObjective(Objective):
    model: Any
    projection: nn.Linear  # from the student's embedding to the parent's, which is a class token that BPLAT lacks
    embedding_mean: Tensor  # of the parent's embeddings
    embedding_deviation: Tensor

    def __init__(self, setup: Setup) -> None:
        config: Any = setup.model.config
        super().__init__(setup, nn.Linear(config.width, config.width))
        self.streams = Streams(config)
        self.register_buffer("embedding_mean", torch.zeros(config.width))
        self.register_buffer("embedding_deviation", torch.ones(config.width))
        self.parent_classifier = nn.Linear(config.width, len(setup.card.classes)).requires_grad_(False)

    def loss(self, *batch: Tensor) -> Tensor:
        images, labels, parent_streams, parent_embedding, forcing = batch
        x, errors = self._imitate(images, self.streams.without_position(parent_streams), forcing)
        embedding = self.model.norm(x).mean((1, 2))
        embedding_error = mse_loss(self.projection(embedding).float(), self.standardised(parent_embedding))
        imitation = errors.mean() + errors[-1] + EMBEDDING * embedding_error
        targets = self._targets(labels, parent_embedding)
        return cross_entropy(self.model.head(embedding).float(), targets) + self.recipe.map_loss * imitation

    def standardised(self, parent_embedding: Tensor) -> Tensor:
        return (parent_embedding - self.embedding_mean) / (self.embedding_deviation + 1e-5)

    def _imitate(self, images: Tensor, wanted: Tensor, forcing: Tensor) -> tuple[Tensor, Tensor]:
        """The student's last stream, and its error after each sublayer.

        After each sublayer the stream is drawn toward the parent's by `forcing`. At 1 every sublayer learns by itself
        from a sound input, which is quick. At 0 this is the ordinary network, and each learns to mend earlier errors.
        """
        errors = []

        def compared(x: Tensor, stream: int) -> Tensor:
            error = (x - wanted[stream]) / self.streams.deviations[stream]
            # Not the square, since a few tokens have a very large norm and would drown the rest.
            errors.append(2 * smooth_l1_loss(error, torch.zeros_like(error)))
            return x.lerp(wanted[stream], forcing)

        with torch.autocast(images.device.type, enabled=False):  # half precision would lose the pixels' low bits
            x = self.model.stem(images)
        for index, block in enumerate(self.model.blocks):
            x = compared(x + block.attention(block.attention_norm(x)), 2 * index + 1)
            x = compared(x + block.ffn(block.ffn_norm(x)), 2 * index + 2)
        return x, torch.stack(errors)

    def _targets(self, labels: Tensor, parent_embedding: Tensor) -> Tensor:
        """The parent's answer, mixed with the label where there is one."""
        answers = self.parent_classifier(parent_embedding).float().softmax(1)
        given = augment.smoothed(labels.clamp(min=0), self.recipe, answers.shape[1])
        return torch.where(labels[:, None] == UNLABELLED, answers, given.lerp(answers, PARENTS_SHARE))


class Inherited(Supervised):
    state: InheritedObjective
    batches: InheritedBatches

    def build_batches(self) -> Batches:
        setup = self.setup
        assert setup.teacher
        parent = Parent(setup.teacher.model, setup.teacher.card.size)
        return InheritedBatches(setup.images, setup.recipe, self.labelled.seed, self.processes, parent, setup.card.size)

    def build_objective(self) -> Objective:
        return InheritedObjective(self.setup)

    @torch.no_grad()
    def begin(self) -> None:
        """On the CPU, since it is a minute of linear algebra that needs fp32 and gains little from a GPU."""
        note("converting the parent, layer by layer")
        self.state.cpu().eval()
        images, streams = self._conversion_sample()
        self.state.streams.measure(streams)
        reseed(self.batches.seed)
        convert(self.setup.model, self.batches.parent, self.state.streams, images, streams)
        self._fit_classifiers()
        self.state.to(self.processes.device)
        self.processes.share(self.state.state_dict().values())
        super().begin()

    def prepare(self, progress: RunProgress, stop: threading.Event) -> None:
        self.batches.parent.model.to(self.processes.device)
        super().prepare(progress, stop)

    def _conversion_sample(self) -> tuple[Tensor, Tensor]:
        """Augmented images, and the parent's streams for them."""
        recipe = replace(self.setup.recipe, batch_size=CHUNK, amp="off")
        source = replace(self.batches, recipe=recipe, processes=Processes(torch.device("cpu")))
        taken = source.first(max(FEWEST_CONVERSION_IMAGES, CONVERSION_TOKENS // self.state.model.config.grid**2))
        return torch.cat([batch[0] for batch in taken]), torch.cat([batch[2] for batch in taken], 1)

    def _fit_classifiers(self) -> None:
        """The parent's is the one that a frozen run would fit. The student's expects the parent's last stream."""
        state, train, recipe = self.state, self.setup.splits.train, self.setup.recipe
        chosen = sample_of_each_class(train.labels, max(10, CLASSIFIER_IMAGES // len(train.card.classes)))
        embeddings, parent_embeddings = [], []
        for indices in chosen.split(CHUNK):
            streams, embedding = self.batches.parent.outputs(augment.normalise(train.pixels(indices) / 255, train.card))
            embeddings.append(state.model.norm(state.streams.without_position(streams)[-1]).mean((1, 2)))
            parent_embeddings.append(embedding)
        own, parents = torch.cat(embeddings), torch.cat(parent_embeddings)

        sample = train.subset(chosen.tolist())
        _install(fit_classifier(parents, sample, recipe)[0], state.parent_classifier)
        _install(fit_classifier(own, sample, recipe)[0], state.model.head)
        state.embedding_deviation, state.embedding_mean = torch.std_mean(parents, 0)
        regress(state.projection, own, state.standardised(parents), ridge=0.3)


def _install(head: Head, layer: nn.Linear) -> None:
    layer.load_state_dict({"weight": head.weight, "bias": head.bias})
