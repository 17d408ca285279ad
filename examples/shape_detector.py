"""Finds objects with a small detector, and scores it on held-out images.

FOLDER holds annotations.json in COCO's format, and images/. With --generate, scenes of shapes are written there first.
"""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np

import genloader as gl
from genloader import transforms as T
from genloader.sources import Coco

SIZE, STRIDE = 64, 8
CELLS = SIZE // STRIDE
CENTRES = (np.dstack(np.meshgrid(range(CELLS), range(CELLS))) + 0.5) * STRIDE  # x and y of each cell
SHAPES = {"triangle": 3, "diamond": 4, "disc": 24}  # their corners


def generate(folder, scenes=1500):
    rng, images, objects = np.random.default_rng(0), [], []
    (folder / "images").mkdir(parents=True)
    for number in range(scenes):
        height, width = rng.integers(96, 128, 2).tolist()
        image = cv2.resize(rng.integers(0, 110, (8, 8, 3), "uint8"), (width, height))
        for shape in rng.integers(len(SHAPES), size=rng.integers(4)).tolist():
            radius, angles = rng.uniform(14, 24), np.linspace(0, 2 * np.pi, list(SHAPES.values())[shape], False)
            centre = rng.uniform(radius, [width - radius, height - radius])
            outline = (centre + radius * np.c_[np.sin(angles), -np.cos(angles)]).astype("int32")
            cv2.fillPoly(image, [outline], rng.integers(120, 256, 3).tolist())
            box = cv2.boundingRect(outline)
            objects.append({"id": len(objects), "image_id": number, "category_id": shape, "bbox": box})
        cv2.imwrite(str(folder / "images" / f"{number}.jpg"), image)
        images.append({"id": number, "file_name": f"{number}.jpg", "height": height, "width": width})
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES)]
    content = {"images": images, "annotations": objects, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(content))


def make_sources(folder):
    parts = gl.split(Coco(folder / "annotations.json", folder / "images"), {"train": 0.8, "validation": 0.2})
    fit, finish = T.Resize(SIZE, pad_to_aspect_ratio=True), (T.FilterBoxes(min_size=6), T.Normalize())
    train = parts["train"].pipe(fit, T.RandomCrop(SIZE, padding=6), T.RandomFlip(), *finish)
    return train, parts["validation"].pipe(fit, *finish)


def to_grid(image, objects):
    """A cell within a box is to give its class, from 1, and the way to its corners. Others' ways have no weight."""
    classes, ways = np.zeros((CELLS, CELLS), "int64"), np.zeros((CELLS, CELLS, 4))
    for box, label in zip(objects["boxes"], objects["labels"]):
        within = ((box[:2] <= CENTRES) & (box[2:] >= CENTRES)).all(axis=-1)
        classes[within], ways[within] = label + 1, (box - np.tile(CENTRES[within], 2)) / STRIDE
    return image, (classes, ways), (np.ones(classes.shape), classes > 0)


def from_grid(chances, ways):
    boxes, chances = (ways * STRIDE + np.tile(CENTRES, 2)).reshape(-1, 4), chances.reshape(CELLS**2, -1)[:, 1:]
    kept = cv2.dnn.NMSBoxes(np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], chances.max(axis=1), 0.7, 0.3)
    return [(boxes[cell], chances[cell].argmax()) for cell in kept]


def make_loader(source, **options):
    plane = gl.Field((CELLS, CELLS), "float32")
    targets = gl.Field((CELLS, CELLS), "int64"), gl.Field((CELLS, CELLS, 4), "float32")
    return gl.Loader(source.pipe(gl.Map(to_grid, (source.signature[0], targets, (plane, plane)))), **options)


def f1_score(guesses, truths):
    """A guess is right if it has the class of an object not found before, and they share half of their union."""
    right = total = 0
    for found, truth in zip(guesses, truths):
        boxes, is_left = truth["boxes"], np.ones(len(truth["boxes"]), bool)
        for box, label in found:
            shared = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(axis=1)
            union = (box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) - shared
            is_left[np.flatnonzero(is_left & (truth["labels"] == label) & (2 * shared >= union))[:1]] = False
        right, total = right + (~is_left).sum(), total + len(found) + len(boxes)
    return 2 * right / total


def make_model(classes, steps):
    import keras

    x = image = keras.Input((SIZE, SIZE, 3))
    for filters, stride in (16, 2), (32, 2), (32, 1), (64, 2), (64, 1), (64, 1):
        x = keras.layers.Conv2D(filters, 3, stride, "same", use_bias=False)(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(x))
    model = keras.Model(image, (keras.layers.Dense(classes + 1, "softmax")(x), keras.layers.Dense(4)(x)))
    # At a constant rate the weights never settle, and the score depends on where the last few batches left them.
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.005, steps))
    model.compile(optimizer, ("sparse_categorical_crossentropy", "mae"), loss_weights=(1, 2))
    return model


def main(folder, epochs):
    import keras

    keras.utils.set_random_seed(0)
    train, validation = make_sources(folder)
    loader = make_loader(train, batch_size=16, shuffle=True)
    model = make_model(len(train.class_names), steps=epochs * len(loader))
    model.fit(loader, epochs=epochs, verbose=2)

    seen, truths = ([objects for _, objects in gl.Batches(part, batch_size=None)] for part in (train, validation))
    found = [from_grid(*outputs) for _, outputs in gl.predict(model, make_loader(validation))]
    boxes, labels = (np.concatenate([objects[key] for objects in seen]) for key in ("boxes", "labels"))
    usual = [[(boxes.mean(axis=0), np.bincount(labels).argmax())]] * len(truths)
    print(f"F1 score on held-out images: {f1_score(found, truths):.3f}")
    print(f"Baseline, always the mean box and the commonest class: {f1_score(usual, truths):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--generate", action="store_true")
    parser.add_argument("--epochs", type=int, default=12)
    options = parser.parse_args()
    if options.generate:
        generate(options.folder)
    main(options.folder, options.epochs)
