# The loaders of flower_photos.py. Point `root` at your photos.
source: {type: image_folder, root: ../../shared/data/images/photos}
split_by: {stratify: label}
splits:
  train:
    fraction: 0.8
    transforms:
      - {type: random_resized_crop, size: 64, scale: [0.4, 1], interpolation: area}
      - {type: random_rotation, degrees: 20}
      - {type: color_jitter, brightness: 0.2, contrast: 0.2, saturation: 0.2}
      - {type: normalize, mean: 0.5, std: 0.25}
    batch_size: 16
    shuffle: true
    batch_transforms:
      - {type: append_flipped}
  validation:
    fraction: 0.2
    transforms:
      - {type: resize, size: 64, crop_to_aspect_ratio: true, interpolation: area}
      - {type: normalize, mean: 0.5, std: 0.25}
